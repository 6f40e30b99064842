"""A run's copy of the user's code, for people to read and to name. lm never runs it unasked."""

from collections.abc import Iterable
from pathlib import Path

from lm.files import write_text
from lm.ideas.catalog import Definition
from lm.runs.folder import RunFolder


def keep_copies(run: RunFolder, definitions: Iterable[Definition]) -> list[str]:
    """Returns the `plugins` that repeat the run: as they were given, or the copy where the code had no file."""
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
