"""What each version changed, from the copies of the code that its runs keep. They are read, and never run."""

import ast
import difflib
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lm.console import one_line
from lm.plugins.snapshot import DefiningNode, reachable_statements
from lm.privacy import code_without_secrets
from lm.reporting.collecting.factors import level_name
from lm.reporting.collecting.versions import Version
from lm.reporting.pages.wording import counted
from lm.reporting.report import Report
from lm.storage.folder import RunFolder
from lm.storage.records import FILE

MOST_LINES = 12
WIDEST = 160
GAP = "…"


@dataclass(frozen=True)
class Edit:
    """From one version to the next."""

    version: Version
    title: str
    lines: list[str]  # a diff; none for the first version


def edits(report: Report) -> list[Edit]:
    found = []
    for index, version in enumerate(report.versions):
        title = level_name(version.factor, version.level) + (" (the latest)" if version.is_latest else "")
        if version.number == 1:
            found.append(Edit(version, f"{title} is the first version.", []))
            continue
        before = report.versions[index - 1]
        names = [name for name in before.marks | version.marks if before.marks.get(name) != version.marks.get(name)]
        files = [name for name in names if name.startswith(FILE)]
        code = [name for name in names if name not in files]
        lines = _diff(before.run.path, version.run.path, code) if code else []
        clauses = [f"its {name} differs" for name in files]
        if code and not lines:
            clauses.append("its code differs, but the runs have no copies to compare")
        ending = f": {'; '.join(clauses)}" if clauses else ""
        found.append(Edit(version, f"{title}, against v{before.number}{ending}{':' if lines else '.'}", lines))
    return found


def _diff(old: Path, new: Path, names: Collection[str]) -> list[str]:
    symbols = {re.split("[.=]", name)[-1] for name in names}
    before = _sources(old, symbols)
    after = _sources(new, symbols)
    if not (before and after):
        return []
    if len(before) == len(after) == 1:  # it may have been renamed
        before = dict(zip(after, before.values(), strict=True))
    lines = []
    for file in before | after:
        changes = list(difflib.unified_diff(before.get(file, []), after.get(file, []), n=0, lineterm=""))[3:]
        if changes and len(before | after) > 1:
            lines.append(f"{file}:")
        lines += [GAP if line.startswith("@@") else line[0] + code_without_secrets(line[1:]) for line in changes]
    if len(lines) > MOST_LINES + 1:
        lines[MOST_LINES:] = [f"{GAP} and {counted(len(lines) - MOST_LINES, 'more line')}"]
    return [one_line(line if len(line) <= WIDEST else line[:WIDEST] + GAP) for line in lines]


def _sources(run: Path, symbols: set[str]) -> dict[str, list[str]]:
    folder = RunFolder(run).plugins
    sources = {}
    for file in sorted(folder.rglob("*.py")):
        with suppress(OSError):
            if file.resolve().is_relative_to(folder.resolve()):  # a link could bring any file into a shared report
                text = file.read_text("utf-8", errors="replace")
                sources[file.relative_to(folder).as_posix()] = _lines_behind(text, symbols)
    return sources


def _lines_behind(text: str, symbols: set[str]) -> list[str]:
    """Without the file's other ideas, whose edits make no version of this one."""
    lines = dict(enumerate(text.expandtabs(4).split("\n"), start=1))
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(text)
        defined = [node for node in tree.body if isinstance(node, DefiningNode)]
        reached = [each for node in defined if node.name in symbols for each in reachable_statements(tree, node.name)]
        for node in (node for node in defined if reached and node not in reached):
            first = min(part.lineno for part in (node, *node.decorator_list))
            lines |= dict.fromkeys(range(first, (node.end_lineno or first) + 1), "")
    return [line for line in lines.values() if line.strip()]
