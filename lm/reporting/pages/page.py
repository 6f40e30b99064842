"""The Page: all that a report says, with its commands and the diffs between versions of the user's code."""

import ast
import difflib
import re
import shlex
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm.console import one_line
from lm.keys import as_typed
from lm.plugins.snapshot import DefiningNode, reachable_statements
from lm.privacy import code_without_secrets
from lm.reporting.collecting.factors import level_name
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.document import BasePage, Command, Paragraph, counted
from lm.reporting.pages.fields import attributes, report_fields, winner_fields
from lm.reporting.pages.headline import about_the_winner, against_counts, answer, worth
from lm.reporting.pages.tables import held_equal, scope, tables
from lm.reporting.report import Report
from lm.storage.folder import RunFolder
from lm.storage.records import FILE
from lm.storage.runs import StoredRun

MOST_LINES = 12
WIDEST = 160
GAP = "…"


def _edits(report: Report) -> Iterator[Paragraph]:
    """Describe each version, with its diff from the one before."""
    for index, version in enumerate(report.versions):
        title = level_name(version.factor, version.level) + (" (the latest)" if version.is_latest else "")
        if version.number == 1:
            yield Paragraph(f"{title} is the first version.")
            continue
        before = report.versions[index - 1]
        names = sorted({name for name, _ in before.marks.items() ^ version.marks.items()})
        code = [name for name in names if not name.startswith(FILE)]
        lines = _diff(before.run.path, version.run.path, code) if code else []
        clauses = [f"its {name} differs" for name in names if name not in code]
        if code and not lines:
            clauses.append("its code differs, but the runs have no copies to compare")
        ending = f": {'; '.join(clauses)}" if clauses else ""
        yield Paragraph(f"{title}, against v{before.number}{ending}{':' if lines else '.'}", lines)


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
    """Leave out the file's other ideas, whose edits make no version of this one."""
    lines = text.expandtabs(4).split("\n")
    with suppress(SyntaxError, ValueError):
        tree = ast.parse(text)
        defined = [node for node in tree.body if isinstance(node, DefiningNode)]
        reached = [each for node in defined if node.name in symbols for each in reachable_statements(tree, node.name)]
        for node in (node for node in reversed(defined) if reached and node not in reached):
            del lines[[*node.decorator_list, node][0].lineno - 1 : node.end_lineno]
    return list(filter(str.strip, lines))


CONFIRMATION = "confirm.yaml"
LADDER = "ablation.ladder="
BITS_PER_BYTE = "Bits per byte is how well a model predicts text that it was not trained on: the fewer the better."


class Page(BasePage):
    """A report in words."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.title = f"Report on {report.name}: {scope(report)}"
        self.answer = list(map(one_line, answer(report)))
        self.held_equal = held_equal(report)
        self.worth = worth(report)
        self.remarks = list(filter(None, [self.held_equal, *self.worth, against_counts(report)]))
        self.cautions = cautions(report)
        self.winner = about_the_winner(report)
        self.generate_command = _generate_command(report)
        self.confirm_command = confirm_command(report)
        self.next_rung_command = _next_rung_command(report)
        self.edits = list(_edits(report))
        self.tables = tables(report)
        self.paragraphs = {
            "effects_by" if report.parts else "effects": [] if report.score.measure else [Paragraph(BITS_PER_BYTE)],
            "next": list(self._next_steps()),
            "versions": self.edits,
        }

    def _next_steps(self) -> Iterator[Paragraph]:
        if self.next_rung_command:
            yield Paragraph("Extend the ladder, which reuses every finished run:", [self.next_rung_command])
        if self.generate_command:
            yield Paragraph(f"{self.winner} Try it:", [self.generate_command])
        if self.confirm_command:
            why = ", since adding seeds until a verdict appears finds false ones"
            if self.report.tried:
                why = " and unused text, comparing only the best try with the baseline"
            yield Paragraph(f"Confirm on fresh seeds{why}:", [self.confirm_command])

    def fields(self) -> dict[str, Any]:
        return report_fields(self.report) | {
            "versions": [
                {
                    **attributes(version, "factor", "level", "number"),
                    "latest": version.is_latest,
                    "diff": list(edit.code),
                }
                for version, edit in zip(self.report.versions, self.edits, strict=True)
            ],
            "winner": winner_fields(self.report, self.generate_command),
            "confirm_command": self.confirm_command,
        }


def from_here(path: str | Path) -> str:
    """Make a path in the working folder relative to it, so that it holds when the project moves."""
    rest = str(path).removeprefix(f"{Path.cwd()}/")
    # A bare name could pass for a module's, and the others for an option or the home.
    is_unclear = rest != str(path) and (rest.startswith(("-", "~")) or not {"/", "."} & set(rest))
    return f"./{rest}" if is_unclear else rest


def confirm_command(report: Report) -> str | None:
    """None where there is nothing to confirm, or the file could not be written."""
    has_claim = report.finalists if report.tried else any(effect.pairs for effect in report.effects)
    if report.out is None or report.question.confirmation or not has_claim:
        return None
    return Command(["python", "-m", "lm.train", "-m", f"experiment={from_here(report.out / CONFIRMATION)}"])


def plugins_of(report: Report, run: StoredRun) -> list[str]:
    """Among tries, the run's own copies: the files themselves may hold another version, now or after the next edit."""
    folder = RunFolder(run.path)
    reads_files = any(name.startswith(FILE) for name in run.code)  # which it may look for beside itself
    plugins = []
    for number, plugin in enumerate(run.config["plugins"] or ()):
        copy = folder.plugin_copy(number, plugin) if report.tried else None
        plugins.append(from_here(plugin if copy is None or (reads_files and _same_text(copy, Path(plugin))) else copy))
    return plugins


def _same_text(one: Path, other: Path) -> bool:
    with suppress(OSError, UnicodeError):
        return one.read_text("utf-8") == other.read_text("utf-8")
    return False


def _generate_command(report: Report) -> str | None:
    if not (winner := report.winner):
        return None
    plugins = [word for plugin in plugins_of(report, winner.run) for word in ("--plugin", plugin)]
    return Command(["lm", "generate", from_here(winner.path), *plugins, "--prompt", "The"])


def _next_rung_command(report: Report) -> str | None:
    """The sweep again, with a ladder that reaches further towards the arms that are off it."""
    multiples = {*report.question.ladder, *(multiple for ladder in report.ladders for multiple in ladder.rungs)}
    further = {2 * max(multiples) for found in report.speedups.values() if found.place == "above"}
    further |= {min(multiples) / 2 for found in report.speedups.values() if found.place == "below"}
    if not further:
        return None
    command = max((rung.run for rung in report.rungs if rung.run), key=lambda run: run.created).manifest.command
    if report.question.ladder:  # the latest command may only have added an arm
        commands = report.record.commands
        command = next((each for each in reversed(commands) if LADDER in each), commands[0])
    try:
        words = [word for word in shlex.split(command) if not word.lstrip("+").startswith(LADDER)]
    except ValueError:
        words = []
    return Command([*words, LADDER + as_typed(sorted(multiples | further))])
