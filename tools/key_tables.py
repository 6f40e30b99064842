"""`make docs`: write the tables of keys in docs/reference/settings.md, from the comments in the schema."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from pathlib import Path
from typing import Any

from lm.keys import OneOf, as_typed, marks_of
from lm.schema import Config

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/settings.md"
START = "<!-- `make docs` writes these tables. -->"
END = "<!-- end -->"


def description(section: type, key: Field[Any]) -> str:
    """The comment above the field, and the key's choices unless the comment names them all."""
    comment = re.search(rf"((?:^    # .*\n)+)    {key.name}:", inspect.getsource(section), re.MULTILINE)
    if not comment:
        raise SystemExit(f"{section.__name__}.{key.name} has no description. Write one in a comment above the field.")
    text = " ".join(line.removeprefix("    # ") for line in comment[1].splitlines())
    choices = [f"`{choice}`" for mark in marks_of(key) if isinstance(mark, OneOf) for choice in mark]
    if all(choice in text for choice in choices):
        return text
    return f"{text} It can be {', '.join(choices[:-1])} or {choices[-1]}."


def table(title: str, section: type, prefix: str) -> Iterator[str]:
    yield from (f"### {title}", "", "| Key | Default | Meaning |", "|---|---|---|")
    for key in fields(section):
        if not is_dataclass(key.default_factory):
            default = getattr(section(), key.name)
            shown = "" if default in (None, [], {}) else f"`{as_typed(default)}` "
            yield f"| `{prefix}{key.name}` | {shown}| {description(section, key)} |"
    yield ""


def updated_page() -> str:
    lines = [*table("General", Config, "")]
    for part in fields(Config):
        if isinstance(section := part.default_factory, type) and is_dataclass(section):
            lines += table(f"`{part.name}`", section, f"{part.name}.")
    page = PAGE.read_text(encoding="utf-8")
    return "\n".join([page[: page.index(START)] + START, "", *lines, page[page.index(END) :]])


if __name__ == "__main__":
    PAGE.write_text(updated_page(), encoding="utf-8")
