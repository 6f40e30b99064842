"""A report as a document, with its commands and the diffs between versions of the user's code."""

import ast
import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lm.console import one_line
from lm.keys import as_typed
from lm.plugins.snapshot import DefiningNode, reachable_statements
from lm.privacy import code_without_secrets
from lm.reporting.collecting.factors import Version, level_name
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.document import Command, Document, Paragraph, listing
from lm.reporting.pages.fields import attributes, report_fields, winner_fields
from lm.reporting.pages.headline import about_the_winner, against_ngram_baseline, answer, speedup_sentences
from lm.reporting.pages.tables import held_equal, scope, tables
from lm.reporting.report import Report
from lm.storage.records import FILE
from lm.storage.runs import StoredRun

MOST_LINES = 12
WIDEST = 160
GAP = "…"
CONFIRMATION = "confirm.yaml"
BITS_PER_BYTE = "Bits per byte measures how well a model predicts text that it was not trained on. Lower is better."


def report_document(report: Report) -> Document:
    changes = [_describe_version(report, version) for version in report.versions]
    fields = report_fields(report) | {
        "versions": [
            {**attributes(version, "factor", "level", "number"), "latest": version.is_latest, "diff": list(change.code)}
            for version, change in zip(report.versions, changes, strict=True)
        ],
        "winner": winner_fields(report, generate_command(report)),
        "confirm_command": confirm_command(report),
    }
    paragraphs = {
        "effects_by" if report.parts else "effects": [] if report.score.measure else [Paragraph(BITS_PER_BYTE)],
        "next": list(_next_steps(report)),
        "versions": changes,
    }
    conditions = held_equal(report)
    remarks = list(filter(None, [conditions, *speedup_sentences(report), against_ngram_baseline(report)]))
    title = f"Report on {report.name}: {scope(report)}"
    return Document(
        title, answer(report), cautions(report), fields, tables(report), paragraphs, {}, remarks, conditions
    )


def _next_steps(report: Report) -> Iterator[Paragraph]:
    if further := {found.next_multiple for found in report.speedups.values() if found.next_multiple}:
        multiples = further.union(report.question.ladder, *(ladder.rungs for ladder in report.ladders))
        yield Paragraph(
            "Some speed-ups are only bounds. To measure them, repeat the sweep with these budgets for the baseline. "
            "Its finished runs are reused.",
            [Command([f"ablation.ladder={as_typed(sorted(multiples))}"])],
        )
    if command := generate_command(report):
        yield Paragraph(f"{about_the_winner(report)} To try it:", [command])
    if command := confirm_command(report):
        yield Paragraph(
            "To confirm the best attempt against the baseline, on fresh seeds and unused text:"
            if report.tried
            else "Adding seeds until a verdict appears gives false verdicts. To confirm this result on fresh seeds:",
            [command],
        )


def _describe_version(report: Report, version: Version) -> Paragraph:
    """Say how a version of the user's code differs from the one before it."""
    title = level_name(version.factor, version.level) + (" (the latest)" if version.is_latest else "")
    if version.number == 1:
        return Paragraph(f"{title} is the first version.")
    before = report.versions[report.versions.index(version) - 1]
    names = sorted({name for name, _ in before.marks.items() ^ version.marks.items()})
    symbols = {re.split("[.=]", name)[-1] for name in names if not name.startswith(FILE)}
    old, new = (_source_lines(each.run, symbols) for each in (before, version))
    changes = list(difflib.unified_diff(old, new, n=0, lineterm=""))[3:] if symbols and old and new else []
    lines = [GAP if line.startswith("@@") else line[0] + code_without_secrets(line[1:]) for line in changes]
    if len(lines) > MOST_LINES + 1:
        lines[MOST_LINES:] = [f"{GAP} and {len(lines) - MOST_LINES} more lines"]
    edited = listing([f"the {name}" if name.startswith(FILE) else f"the code of {name}" for name in names])
    return Paragraph(
        one_line(f"{title} differs from v{before.number} in {edited}."),
        [one_line(line if len(line) <= WIDEST else line[:WIDEST] + GAP) for line in lines],
    )


def _source_lines(run: StoredRun, symbols: set[str]) -> list[str]:
    """Return the lines of the run's plug-ins, without the functions and classes that the `symbols` do not use."""
    folder = run.folder.plugins
    kept = []
    for file in sorted(folder.rglob("*.py")):
        lines = []
        with suppress(OSError, SyntaxError, ValueError):
            if file.resolve().is_relative_to(folder.resolve()):  # A link could bring any file into a shared report.
                text = file.read_text("utf-8", errors="replace")
                lines = text.expandtabs(4).split("\n")
                tree = ast.parse(text)
                defined = [node for node in tree.body if isinstance(node, DefiningNode)]
                used = [each for n in defined if n.name in symbols for each in reachable_statements(tree, n.name)]
                for node in reversed(defined):
                    if used and node not in used:
                        del lines[[*node.decorator_list, node][0].lineno - 1 : node.end_lineno]
        kept += lines
    return list(filter(str.strip, kept))


def from_here(path: str | Path) -> str:
    """Make a path in the working folder relative to it, so that it holds when the project moves."""
    rest = str(path).removeprefix(f"{Path.cwd()}/")
    # A bare name could be taken for a module, a leading - for an option, and a leading ~ for the home folder.
    is_unclear = rest != str(path) and (rest.startswith(("-", "~")) or not {"/", "."} & set(rest))
    return f"./{rest}" if is_unclear else rest


def confirm_command(report: Report) -> str | None:
    """Return None if there is nothing to confirm, or if confirm.yaml could not be written."""
    has_claim = report.finalists if report.tried else any(effect.pairs for effect in report.effects)
    if report.out is None or report.question.confirmation or not has_claim:
        return None
    return Command(["python", "-m", "lm.train", "-m", f"experiment={from_here(report.out / CONFIRMATION)}"])


def plugins_of(report: Report, run: StoredRun) -> list[str]:
    """Return the run's plug-ins. Where the user is editing them, these are the copies that the run has kept."""
    reads_files = any(name.startswith(FILE) for name in run.code)  # A plug-in may look for them beside itself.
    plugins = []
    for number, plugin in enumerate(run.config["plugins"] or ()):
        copy = run.folder.plugin_copy(number, plugin) if report.tried else None
        plugins.append(from_here(plugin if copy is None or (reads_files and _same_text(copy, Path(plugin))) else copy))
    return plugins


def _same_text(one: Path, other: Path) -> bool:
    with suppress(OSError, UnicodeError):
        return one.read_text("utf-8") == other.read_text("utf-8")
    return False


def generate_command(report: Report) -> str | None:
    if not (winner := report.winner):
        return None
    plugins = [word for plugin in plugins_of(report, winner.run) for word in ("--plugin", plugin)]
    return Command(["lm", "generate", from_here(winner.path), *plugins, "--prompt", "The"])
