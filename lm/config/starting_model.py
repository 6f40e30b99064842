"""What `train.init_from` passes on to a config."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm.config.escaping import literal
from lm.config.keys import dotted
from lm.errors import UserError


def starting_model(init_from: str, with_ideas: bool) -> dict[str, Any]:
    """The keys that default to the values of train.init_from. It passes on its ideas, and never a plug-in."""
    from lm.runs.model_folder import find_model

    stored = find_model(init_from)
    values = {f"model.{name}": value for name, value in asdict(stored.config).items() if "dropout" not in name}
    return values | (_stored_ideas(stored.weights.with_name("config.json")) if with_ideas else {})


def _stored_ideas(path: Path) -> dict[str, Any]:
    try:
        ideas = json.loads(path.read_text(encoding="utf-8-sig")).get("ideas") or {}
        return dotted({name: literal(dict(idea["options"])) for name, idea in ideas.items()}, "ideas.")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"The ideas in {path} are damaged. Restore it from a copy.") from error
