"""What `train.init_from` passes on to a config."""

from dataclasses import asdict
from typing import Any

from lm.config.escaping import literal
from lm.config.keys import dotted


def starting_model(init_from: str, with_ideas: bool) -> dict[str, Any]:
    """The keys that default to the values of train.init_from. It passes on its ideas, and never a plug-in."""
    from lm.runs.model_folder import find_model

    stored = find_model(init_from)
    values = {f"model.{name}": value for name, value in asdict(stored.config).items() if "dropout" not in name}
    ideas = {name: literal(idea["options"]) for name, idea in stored.ideas.items()}
    return values | (dotted(ideas, "ideas.") if with_ideas and ideas else {})
