"""A model that no stock architecture expresses travels with the package's own code, for `trust_remote_code`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.convert.idea_code import idea_code
from lm.ideas.chosen import Ideas
from lm.model.transformer import Transformer
from lm.source import PACKAGE

ENTRY = "modeling_lm"
OWN_IMPORT = re.compile(r"^(\s*from )lm\.([\w.]+)(?= import )", re.MULTILINE)


def write_code(folder: Path, model: Transformer, ideas: Ideas) -> dict[str, Any]:
    """Returns the settings that go with it."""
    config, of_ideas = model.config, idea_code(ideas)
    _copy_code(folder, of_ideas.sources)
    return {
        "model_type": "lm",
        "architectures": ["LmForCausalLM"],
        "auto_map": {"AutoConfig": f"{ENTRY}.LmConfig", "AutoModelForCausalLM": f"{ENTRY}.LmForCausalLM"},
        "lm_settings": asdict(config.explicit()),
        "eod_id": model.eod_id,
        "lm_ideas": of_ideas.settings,
        "lm_ideas_seed": ideas.seed,
        "lm_cacheable": model.additions.cacheable,
        # Other tools look for these.
        "num_hidden_layers": config.n_layers,
        "hidden_size": config.d_model,
        "num_attention_heads": config.n_heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.context,
    }


def _copy_code(folder: Path, of_ideas: dict[str, str]) -> None:
    """The files lie side by side, as transformers follows no subfolders."""
    sources: dict[str, str] = {}
    _collect(f"convert.{ENTRY}", sources)
    for name, source in of_ideas.items():
        _add(name, source, sources)
    names = "".join(f"from .{name} import __doc__ as _\n" for name in sources if name != ENTRY)
    sources[ENTRY] += (
        f"\n\n# This runs the ideas' files. Also, early transformers 5 loads only the files named here.\n{names}"
    )
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source, encoding="utf-8")


def _collect(module: str, sources: dict[str, str]) -> None:
    """Add a module of lm and all that it imports from lm, with those imports made relative."""
    if (name := _flat_name(module)) not in sources:
        _add(name, PACKAGE.joinpath(*module.split(".")).with_suffix(".py").read_text(encoding="utf-8"), sources)


def _add(name: str, source: str, sources: dict[str, str]) -> None:
    sources[name] = OWN_IMPORT.sub(lambda found: f"{found[1]}.{_flat_name(found[2])}", source)
    for _, imported in OWN_IMPORT.findall(source):
        _collect(imported, sources)


def _flat_name(module: str) -> str:
    return ENTRY if module.endswith(ENTRY) else "lm_" + module.replace(".", "_")
