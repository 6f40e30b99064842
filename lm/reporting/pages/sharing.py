"""A report as others may see it: with no credential, and no path that leads out of the working folder."""

import functools
import glob
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from lm.keys import Kind
from lm.privacy import TAG, shareable
from lm.reporting.collecting.factors import Factor
from lm.reporting.collecting.selection import Fate
from lm.reporting.collecting.stored_runs import StoredRun
from lm.reporting.report import Report
from lm.schema import is_of
from lm.storage.arm_id import ARM
from lm.storage.sweep_record import SweepRecord

ByKey = TypeVar("ByKey", bound=dict[str, Any])


def for_sharing(report: Report) -> Report:
    """The same findings. Every file but confirm.yaml is drawn from this, so none needs care of its own."""
    clean = _Cleaner(report.fates)
    return replace(
        report,
        factors=[Factor(factor.name, clean.value(factor.name, factor.levels)) for factor in report.factors],
        fates=list(map(clean.fate, report.fates)),
        rungs=list(map(clean.fate, report.rungs)),
        record=clean.record(report.record),
        versions=[replace(version, level=clean.value(version.factor, version.level)) for version in report.versions],
        shared=True,
    )


def from_here(value: Any) -> Any:
    """A path in the working folder, relative to it, so that it holds when the project moves. Also at any depth."""
    if isinstance(value, dict):
        return {key: from_here(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(from_here, value))
    if not isinstance(value, str) or not value.startswith("/"):
        return value
    for folder in str(Path.cwd()), glob.escape(str(Path.cwd())):  # a pattern has the second
        if value.startswith(f"{folder}/") and (rest := value.removeprefix(f"{folder}/")):
            # A bare name could pass for a built-in text's or a module's, and the others for an option or the home.
            return f"./{rest}" if rest.startswith(("-", "~")) or not {"/", "."} & set(rest) else rest
    return value


def typed_path(report: Report, folder: Path) -> Path:
    """The folder of the runs or of the report, as a command names it."""
    path = from_here(str(folder))
    return Path(shareable(path) if report.shared else path)


class _Cleaner:
    def __init__(self, fates: list[Fate]) -> None:
        self.aliases: dict[tuple[str, str], str] = {}
        self.uses: Counter[tuple[str, str]] = Counter()
        self.text = functools.cache(self._text)
        self.folders: dict[str, str] = {}
        for fate in fates:
            if fate.name and _may_hold_credential(fate.name, fate.run.config if fate.run else fate.levels):
                self.folders[fate.name] = f"…-{fate.name.rpartition('-')[2]}"  # its id is enough to find it

    def fate(self, fate: Fate) -> Fate:
        return replace(
            fate,
            name=fate.name and self.folder(fate.name),
            levels=self.settings(fate.levels),
            detail=self.text(fate.detail),
            run=fate.run and self.run(fate.run),
        )

    def run(self, run: StoredRun) -> StoredRun:
        return replace(
            run,
            name=self.folder(run.name),
            config=self.settings(run.config),
            manifest=replace(run.manifest, command=self.text(run.manifest.command)),
            failure=run.failure and replace(run.failure, message=self.text(run.failure.message)),
        )

    def record(self, record: SweepRecord) -> SweepRecord:
        jobs = [
            replace(job, levels=self.settings(job.levels), folder=job.folder and self.folder(job.folder))
            for job in record.jobs
        ]
        return replace(
            record,
            command=self.text(record.command),
            earlier_commands=list(map(self.text, record.earlier_commands)),
            axes=self.settings(record.axes),
            jobs=jobs,
            rates=[replace(search, levels=self.settings(search.levels)) for search in record.rates],
        )

    def settings(self, settings: ByKey) -> ByKey:
        return type(settings)({key: self.value(key, value) for key, value in settings.items()})

    def value(self, key: str, value: Any) -> Any:
        """Two values of one key stay two, even where only their folders told them apart."""
        if isinstance(value, list | tuple):
            return type(value)(self.value(key, item) for item in value)
        if not isinstance(value, str) or key == ARM or is_of(key, Kind.TEXT_LIST):
            return value
        if (key, value) not in self.aliases:
            alias = shareable({key: value})[key]
            self.uses[key, alias] += 1
            number = self.uses[key, alias]
            self.aliases[key, value] = alias if number == 1 else f"{alias} ({number})"
        return self.aliases[key, value]

    def folder(self, name: str) -> str:
        return self.folders.get(name, name)

    def _text(self, text: str) -> str:
        for name, alias in self.folders.items():
            text = text.replace(name, alias)
        return shareable(text)


def _may_hold_credential(folder: str, settings: Mapping[str, Any]) -> bool:
    """An earlier lm named a run's folder after its levels as they were typed, a URL's path included."""
    hidden = [key for key, value in settings.items() if TAG.search(str(value))]
    return any(f"{key.rpartition('.')[2]}_" in folder for key in hidden)
