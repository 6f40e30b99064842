"""How a model folder names its ideas, and how they are found again. It holds no code, and none beside it is run."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lm.console import warn
from lm.errors import UserError
from lm.ideas.catalog import Catalog, built_in_idea
from lm.ideas.chosen import Choice, Ideas
from lm.runs.folder import RunFolder
from lm.runs.plugin_copies import find_copy

IDEA_KEYS = "options", "built_in", "fingerprint", "plugin"
Stored = Mapping[str, Mapping[str, Any]]


def describe_ideas(ideas: Ideas) -> dict[str, dict[str, Any]]:
    """A plug-in by its file's name alone: a model folder gets passed on."""
    return {
        name: {
            "options": choice.options,
            "built_in": choice.definition.built_in,
            "fingerprint": choice.definition.fingerprint,
            "plugin": choice.definition.code.main.relative_path.as_posix(),
        }
        for name, choice in ideas.chosen.items()
    }


def find_ideas(stored: Stored, seed: int, plugins: Sequence[str | Path], run: RunFolder) -> Ideas:
    catalog, chosen = Catalog(plugins), {}
    for name, idea in stored.items():
        definition = built_in_idea(name) if idea["built_in"] else catalog.own("idea", name)
        if definition is None:
            raise UserError(
                f"This model needs the idea {name}, from the plug-in {idea['plugin']}. lm runs only code that "
                f"you name: add --plugin FILE, or plugins=FILE in Python or in training.{_about_the_copy(run, idea)}"
            )
        chosen[name] = Choice(definition, dict(idea["options"]))
    ideas = Ideas(chosen, seed)
    for name in edited_ideas(stored, ideas):
        warn(
            f"The code of the idea {name} has changed since this model was trained.{_about_the_copy(run, stored[name])}"
        )
    return ideas


def edited_ideas(stored: Stored, ideas: Ideas) -> list[str]:
    own = {name: choice.definition for name, choice in ideas.chosen.items() if not choice.definition.built_in}
    return [name for name in own.keys() & stored.keys() if own[name].fingerprint != stored[name]["fingerprint"]]


def _about_the_copy(run: RunFolder, idea: Mapping[str, Any]) -> str:
    copy = find_copy(run, str(idea["plugin"]))
    return (
        f" The run keeps the code that it was trained with, for you to read and use: {shlex.quote(str(copy))}"
        if copy
        else ""
    )
