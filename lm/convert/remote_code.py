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


def copy_code(folder: Path, module: str = f"convert.{ENTRY}") -> None:
    """Copy a module and all that it imports from lm. They lie side by side, as transformers follows no subfolders."""
    target = folder / f"{_flat_name(module)}.py"
    if target.exists():
        return
    source = PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8")
    target.write_text(OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source), encoding="utf-8")
    for _, imported in OWN_IMPORT.findall(source):
        copy_code(folder, imported)


def _flat_name(module: str) -> str:
    return ENTRY if module.endswith(ENTRY) else "lm_" + module.replace(".", "_")
