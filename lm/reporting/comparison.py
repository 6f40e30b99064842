"""Several sweeps side by side. Each is judged by itself, so no run is ever compared with another sweep's."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.reporting.collecting.factors import is_bundle
from lm.reporting.findings.effects import Effect
from lm.reporting.pages.sharing import Redactor
from lm.reporting.report import Report, analyse


@dataclass(frozen=True)
class Change:
    """One change to the settings, whatever each sweep calls it."""

    settings: dict[str, tuple[Any, Any]]  # from the baseline's value to its own
    effects: list[Effect | None]  # in each sweep


@dataclass(frozen=True)
class Comparison:
    """The reports of several folders, and the changes that any of them measured."""

    reports: list[Report]
    changes: list[Change]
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

    changes: dict[Hashable, Change] = {}
    for index, report in enumerate(reports):
        for effect in (effect for effect in report.effects + report.effects_by if effect.pairs):
            settings, code = _what_changes(report, effect)
            key: Hashable = frozenset(settings.items()), code, effect.by, effect.at
            if key in changes and changes[key].effects[index]:  # two arms of one sweep stay two
                key = key, effect.name
            changes.setdefault(key, Change(settings, [None] * len(reports))).effects[index] = effect
    return Comparison(reports, list(changes.values()))


def _what_changes(report: Report, effect: Effect) -> tuple[dict[str, tuple[Any, Any]], Hashable]:
    """The keys, and the code. What lm chose or tuned for each arm is no part of the change."""
    base, changed = (arm.runs[0] for arm in report.paired_arms(effect)[0])
    keys = [*([] if is_bundle(effect.factor) else [effect.factor]), *report.changes(effect)]
    settings = {key: (base.setting(key), changed.setting(key)) for key in keys}
    code = frozenset(base.code.items() ^ changed.code.items())
    return {key: (old, new) for key, (old, new) in settings.items() if old != new}, code
