"""Several sweeps side by side. Each is judged by itself, so no run is ever compared with another sweep's."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.console import one_line
from lm.errors import UserError
from lm.keys import as_typed, is_option_of
from lm.reporting.pages.document import NOTHING, BasePage, Table, arrows, counted, listing, outcome_and_size
from lm.reporting.pages.fields import effect_fields
from lm.reporting.pages.headline import VERBS
from lm.reporting.pages.page import Page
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
        """It is named by its keys, since each sweep may have another name for its arm."""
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
    """`question` is as for `analyse`, and holds for each folder. Writes nothing."""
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


class ComparisonPage(BasePage):
    """A comparison in words."""

    def __init__(self, comparison: Comparison) -> None:
        self.reports = comparison.reports
        # The sweeps' names are the titles of columns, so they must differ from those of the first columns too.
        self.sweeps = _numbered([*(report.name for report in self.reports), "Change", "What"])[:-2]
        self.pages = dict(zip(self.sweeps, map(Page, self.reports), strict=True))
        self.texts = list(dict.fromkeys(text for report in self.reports for text in report.texts))
        changes = _changes(dict(zip(self.sweeps, self.reports, strict=True)))
        self.changes = dict(zip(_numbered([change.label for change in changes]), changes, strict=True))
        self.title = f"Report on {listing(self.sweeps)}"
        self.answer = list(map(one_line, self._answer()))
        self.cautions = [one_line(f"{name}: {each}") for name, page in self.pages.items() for each in page.cautions]
        if len(self.texts) > 1:
            self.cautions.insert(0, OTHER_TEXTS)
        self.tables = {"effects": self._effects(), "changes": self._changes(), "baselines": self._baselines()}

    def fields(self) -> dict[str, Any]:
        return {
            "effects": [
                {"change": label, "sweep": name, "by": effect.by, "at": effect.at, **effect_fields(effect)}
                for label, change in self.changes.items()
                for name, effect in change.effects.items()
            ],
            "sweeps": [page.as_json() | {"name": name} for name, page in self.pages.items()],
        }

    def _answer(self) -> Iterator[str]:
        shared = [(label, change) for label, change in self.changes.items() if len(change.effects) > 1]
        if not shared:
            yield "No two of these sweeps make the same change, with the same options and code."
            yield from (f"In {name}: {' '.join(page.answer)}" for name, page in self.pages.items())
        for label, change in shared[:MOST_SPELLED_OUT]:
            where = defaultdict(list)
            for name, effect in change.effects.items():
                where[effect.outcome].append(name)
            clauses = [f"{VERBS.get(outcome, [outcome])[0]} in {listing(names)}" for outcome, names in where.items()]
            yield f"{label}: {'; '.join(clauses)}."
        if shared and (left := len(self.changes) - len(shared[:MOST_SPELLED_OUT])):
            yield f"The table has {counted(left, 'more change')}."

    def _effects(self) -> Table:
        rows = [
            {"Change": label, **{name: outcome_and_size(change.effects.get(name)) for name in self.sweeps}}
            for label, change in self.changes.items()
        ]
        score = self.reports[0].score
        caption = (
            f"Each sweep's verdict, its difference in {score.measure or 'bits per byte'} ({score.gain} is better) "
            "and the 95% interval, as lm report gives them for that folder alone. Two verdicts can differ by chance, "
            "or by the number of seeds."
        )
        return Table("Effects", rows, caption, text=self.sweeps)

    def _changes(self) -> Table:
        rows = [
            {
                "Change": label,
                "Keys": arrows(change.settings),
                "Called": ", ".join(dict.fromkeys(effect.name for effect in change.effects.values())),
            }
            for label, change in self.changes.items()
        ]
        caption = "Changes are matched by these keys and by their code, and not by their names."
        return Table("What each change sets", rows, caption, text=["Keys", "Called"])

    def _baselines(self) -> Table:
        runs = [next(iter(report.compared_runs), None) for report in self.reports]
        keys = dict.fromkeys(key for run in runs if run for key in run.identity)
        differing = [key for key in keys if len({run.value(key) for run in runs if run}) > 1]
        rows = {
            "Runs": list(map(scope, self.reports)),
            "Validation text": [f"text {self.texts.index(run.text) + 1}" if run else NOTHING for run in runs],
            "Score": [f"{report.metric} {report.score.unit}" for report in self.reports],
            **{key: [as_typed(run.value(key)) if run else NOTHING for run in runs] for key in differing},
        }
        records = [{"What": what, **dict(zip(self.sweeps, cells, strict=True))} for what, cells in rows.items()]
        return Table("The sweeps, and how their baselines differ", records, text=self.sweeps)


def _numbered(names: list[str]) -> list[str]:
    """Those that are alike, told apart."""
    return [
        f"{name} ({names[: at + 1].count(name)})" if names.count(name) > 1 else name for at, name in enumerate(names)
    ]
