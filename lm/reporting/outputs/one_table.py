"""One of a report's tables in a file of its own, for a paper."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from lm.errors import UserError
from lm.files import write_text
from lm.reporting.outputs.documents import STAMP, latex_table, markdown_table
from lm.reporting.pages.columns import Table

STAMPS = {".tex": f"% {STAMP}", ".md": f"<!-- {STAMP} -->"}


@dataclass(frozen=True)
class TableFile:
    name: str
    path: Path
    label: str | None

    def __post_init__(self) -> None:
        if self.path.suffix not in STAMPS:
            raise UserError(f"--to {self.path} names no format. Give a file that ends in .tex or .md.")
        if self.label is not None and self.path.suffix != ".tex":
            raise UserError(f"--label is for LaTeX, and {self.path} is Markdown. Leave it out, or write a .tex file.")
        if self.label is not None and not re.fullmatch(r"[\w:.+/-]+", self.label, re.ASCII):
            raise UserError(f"--label '{self.label}' is not valid. Use letters, digits and :.-_, as in tab:ple.")
        if self.path.exists() and STAMP.encode() not in self.path.read_bytes().partition(b"\n")[0]:
            raise UserError(f"lm did not write {self.path}, and would replace all of it. Give --to a new file.")

    def write(self, tables: Mapping[str, Table], held_equal: str | None = None) -> None:
        if not (table := tables.get(self.name)):
            raise UserError(f"This report has no table '{self.name}'. Give --table one of {', '.join(tables)}.")
        if self.path.suffix == ".tex":
            text = "\n".join(latex_table(table, held_equal, self.label or f"tab:{self.name}"))
        else:
            text = "\n\n".join(markdown_table(table))
        write_text(self.path, f"{STAMPS[self.path.suffix]}\n{text}\n")
