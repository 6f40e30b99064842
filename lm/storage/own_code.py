"""A run's copy of the user's code, and how a model folder names its ideas. lm never runs such a copy unasked."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from typing_extensions import TypedDict  # Before Python 3.12, pydantic needs this one.

from lm.console import warn
from lm.errors import UserError
from lm.files import write_text
from lm.ideas.chosen import Choice, Ideas
from lm.plugins.catalog import Catalog, Definition, built_in_idea
from lm.storage.folder import RunFolder


class StoredIdea(TypedDict):
    """An idea, as a model folder names it."""

    options: dict[str, Any]
    built_in: bool
    fingerprint: str
    plugin: str  # It is the file's name alone, since a model folder gets passed on.


Stored = Mapping[str, StoredIdea]


def keep_copies(run: RunFolder, definitions: Iterable[Definition]) -> list[str]:
    """Copy the code into the run, and return the `plugins` that repeat it: the copy, where code had no file."""
    written: dict[Path, str] = {}
    plugins = []
    for number, (code, plugin) in enumerate({own.code: own.plugin for own in definitions if not own.built_in}.items()):
        texts = {module.relative_path: module.text for module in (code.main, *code.helpers)}
        clashes = any(written.get(run.plugins / path, text) != text for path, text in texts.items())
        folder = run.plugins / str(number) if clashes else run.plugins
        written |= {folder / path: text for path, text in texts.items()}
        plugins.append(plugin or str((folder / code.main.relative_path).absolute()))
    for path, text in written.items():
        write_text(path, text)
    return plugins


def find_copy(run: RunFolder, name: str) -> Path | None:
    return next((file for file in sorted(run.plugins.rglob("*.py")) if file.as_posix().endswith(f"/{name}")), None)


def describe_ideas(ideas: Ideas) -> Stored:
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
    catalog = Catalog(plugins)
    chosen = {}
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


def _about_the_copy(run: RunFolder, idea: StoredIdea) -> str:
    copy = find_copy(run, idea["plugin"])
    if not copy:
        return ""
    return f" The run keeps the code that it was trained with, for you to read and use: {shlex.quote(str(copy))}"
