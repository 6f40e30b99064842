"""Several sweeps side by side. Each is judged by itself, so no run is ever compared with another sweep's."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.keys import as_typed, is_option_of
from lm.reporting.pages.document import NOTHING, Document, Table, arrows, counted, listing, outcome_and_size
from lm.reporting.pages.fields import effect_fields
from lm.reporting.pages.headline import VERBS
from lm.reporting.pages.page import report_document
from lm.reporting.pages.sharing import Redactor
from lm.reporting.pages.tables import scope
from lm.reporting.report import Report, analyse
from lm.reporting.statistics.verdicts import Effect
from lm.storage.records import ARM
from lm.storage.runs import SWITCHES


@dataclass(frozen=True)
class Change:
    """One change to the settings, whatever each sweep calls it."""

    settings: dict[str, tuple[Any, Any]]  # from the baseline's value to its own
    effects: dict[str, Effect]  # by the name of each sweep that has it

    @property
    def label(self) -> str:
        """Its name comes from its keys, since each sweep may have a different name for its arm."""
        effects = list(self.effects.values())
        keys = [key for key in self.settings if not is_option_of(key, *SWITCHES)] or self.settings
        names = [effect.name for effect in effects if effect.factor != ARM][:1]
        names = names or [f"{key}={as_typed(self.settings[key][1])}" for key in keys] or [effects[0].name]
        return listing(names) + effects[0].where


@dataclass(frozen=True)
class Comparison:
    """The reports of several folders."""

    reports: list[Report]
    out: Path | None = None  # where its files go

    @cached_property
    def redact(self) -> Redactor:
        return Redactor(self.reports, [report.folder for report in self.reports])


def compare(folders: Sequence[Path], **question: Any) -> Comparison:
    """Analyse each folder. `question` is as for `analyse`, and holds for each folder. Nothing is written."""
    reports: list[Report] = []
    for folder in folders:
        if any(report.folder.resolve() == folder.resolve() for report in reports):
            raise UserError(f"{folder} is given twice. Name each folder once.")
        try:
            reports.append(replace(analyse(folder, **question), out=None))
        except UserError as error:
            raise error if str(folder) in str(error) else UserError(f"In {folder}: {error}") from None
    if len({(report.score.measure, report.score.better) for report in reports}) > 1:
        raise UserError("These sweeps are judged by different scores. Choose one with --score, such as val_bpb.")
    return Comparison(reports)


def _changes(reports: dict[str, Report]) -> list[Change]:
    """Match the effects by their keys and their code. What lm chose or tuned for each arm is no part of a change."""
    changes: dict[Hashable, Change] = {}
    for sweep, report in reports.items():
        for effect in (effect for effect in report.effects + report.effects_by if effect.pairs):
            base, changed = (report.arms[levels].runs[0] for levels in effect.pairs[0])
            values = {
                key: (base.setting(key), changed.setting(key)) for key in (effect.factor, *report.changes(effect))
            }
            settings = {key: (old, new) for key, (old, new) in values.items() if old != new}
            code = frozenset(base.code.items() ^ changed.code.items())
            key: Hashable = frozenset(settings.items()), code, effect.by, effect.at
            if key in changes and sweep in changes[key].effects:  # Two arms of one sweep stay two.
                key = key, effect.name
            changes.setdefault(key, Change(settings, {})).effects[sweep] = effect
    return list(changes.values())


MOST_SPELLED_OUT = 4
OTHER_TEXTS = "The sweeps were scored on different texts. Compare their verdicts, and not the sizes of the effects."


def comparison_document(comparison: Comparison) -> Document:
    # The sweeps' names are the titles of columns, so they must differ from those of the first columns too.
    sweeps = _numbered([*(report.name for report in comparison.reports), "Change", "What"])
    reports = dict(zip(sweeps, comparison.reports, strict=False))
    documents = {name: report_document(report) for name, report in reports.items()}
    found = _changes(reports)
    changes = dict(zip(_numbered([change.label for change in found]), found, strict=True))
    texts = list(dict.fromkeys(text for report in comparison.reports for text in report.texts))
    cautions = [OTHER_TEXTS] if len(texts) > 1 else []
    cautions += [f"{name}: {caution}" for name, document in documents.items() for caution in document.cautions]
    fields = {
        "effects": [
            {"change": label, "sweep": name, "by": effect.by, "at": effect.at, **effect_fields(effect)}
            for label, change in changes.items()
            for name, effect in change.effects.items()
        ],
        "sweeps": [document.content | {"name": name} for name, document in documents.items()],
    }

    effects = []
    settings = []
    for label, change in changes.items():
        effects.append({"Change": label, **{name: outcome_and_size(change.effects.get(name)) for name in reports}})
        called = ", ".join(dict.fromkeys(effect.name for effect in change.effects.values()))
        settings.append({"Change": label, "Keys": arrows(change.settings), "Called": called})
    score = comparison.reports[0].score
    caption = (
        f"Each cell has one sweep's verdict, its difference in {score.measure or 'bits per byte'} ({score.gain} is "
        "better) and the 95% confidence interval, as lm report gives them for that folder alone. Two verdicts can "
        "differ by chance, or because the sweeps have different numbers of seeds."
    )
    tables = {
        "effects": Table("Effects", effects, caption),
        "changes": Table("What each change sets", settings, "Changes are matched by these keys and by their code."),
        "baselines": _baselines(reports, texts),
    }
    return Document(f"Report on {listing(list(reports))}", list(_answer(changes, documents)), cautions, fields, tables)


def _answer(changes: dict[str, Change], documents: dict[str, Document]) -> Iterator[str]:
    shared = [label for label, change in changes.items() if len(change.effects) > 1][:MOST_SPELLED_OUT]
    for label in shared:
        where = defaultdict(list)
        for name, effect in changes[label].effects.items():
            where[effect.outcome].append(name)
        clauses = [f"{VERBS.get(outcome, [outcome])[0]} in {listing(names)}" for outcome, names in where.items()]
        yield f"{label}: {'; '.join(clauses)}."
    if not shared:
        yield "No two of these sweeps make the same change, with the same options and code."
        yield from (f"In {name}: {' '.join(document.answer)}" for name, document in documents.items())
    elif left := len(changes) - len(shared):
        yield f"The table has {counted(left, 'more change')}."


def _baselines(reports: dict[str, Report], texts: list[str]) -> Table:
    rows: dict[str, dict[str, str]] = defaultdict(lambda: dict.fromkeys(reports, NOTHING))
    runs = {name: report.compared_runs[0] for name, report in reports.items() if report.arms}
    for name, run in runs.items():
        rows["Runs"][name] = scope(reports[name])
        rows["Validation text"][name] = f"text {texts.index(run.text) + 1}"
        rows["Score"][name] = f"{reports[name].metric} {reports[name].score.unit}"
    for key in dict.fromkeys(key for run in runs.values() for key in run.identity):
        if len({run.value(key) for run in runs.values()}) > 1:
            rows[key] |= {name: as_typed(run.value(key)) for name, run in runs.items()}
    return Table("The sweeps, and how their baselines differ", [{"What": what, **rows[what]} for what in rows])


def _numbered(names: list[str]) -> list[str]:
    """Number the names that occur more than once, so that they differ."""
    return [
        f"{name} ({names[: at + 1].count(name)})" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]
