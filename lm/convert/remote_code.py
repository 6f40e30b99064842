"""A model that no stock architecture expresses travels with the package's own code, for `trust_remote_code`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import lm
from lm.model.transformer import Transformer

ENTRY = "modeling_lm"
OWN_IMPORT = re.compile(r"^(\s*from )lm\.([\w.]+)(?= import )", re.MULTILINE)
PACKAGE = Path(lm.__file__).parent


def remote_settings(model: Transformer) -> dict[str, Any]:
    config = model.config
    return {
        "model_type": "lm",
        "architectures": ["LmForCausalLM"],
        "auto_map": {"AutoConfig": f"{ENTRY}.LmConfig", "AutoModelForCausalLM": f"{ENTRY}.LmForCausalLM"},
        "lm_settings": asdict(config.explicit()),
        "eod_id": model.eod_id,
        # Other tools look for these.
        "num_hidden_layers": config.n_layers,
        "hidden_size": config.d_model,
        "num_attention_heads": config.n_heads,
        "max_position_embeddings": config.context,
    }


def copy_code(folder: Path) -> None:
    """The files lie side by side, as transformers follows no subfolders."""
    sources: dict[str, str] = {}
    _collect(f"convert.{ENTRY}", sources)
    names = "".join(f"from .{name} import __doc__ as _\n" for name in sources if name != ENTRY)
    sources[ENTRY] += f"\n\n# Early releases of transformers 5 load only the files that this one names.\n{names}"
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")


def _collect(module: str, sources: dict[str, str]) -> None:
    """Add a module of lm and all that it imports from lm, with those imports made relative."""
    if (name := _flat_name(module)) not in sources:
        source = PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
        sources[name] = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source)
        for _, imported in OWN_IMPORT.findall(source):
            _collect(imported, sources)


def _flat_name(module: str) -> str:
    return ENTRY if module.endswith(ENTRY) else "lm_" + module.replace(".", "_")
