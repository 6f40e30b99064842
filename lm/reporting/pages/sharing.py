"""A report as others may see it: with no credential, and no path that leads out of the working folder."""

import functools
import glob
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm.privacy import TAG, shareable
from lm.reporting.collecting.factors import Factor
from lm.reporting.collecting.selection import Entry
from lm.reporting.collecting.stored_runs import StoredRun
from lm.reporting.report import Report
from lm.runs.arm_id import ARM, ArmId
from lm.runs.sweep_record import SweepRecord


def for_sharing(report: Report) -> Report:
    """The same findings. Every file but confirm.yaml is drawn from this, so none needs care of its own."""
    return replace(_Cleaner(report).report(), shared=True)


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
    def __init__(self, report: Report) -> None:
        self.original = report
        self.aliases: dict[tuple[str, str], str] = {}
        self.uses: Counter[tuple[str, str]] = Counter()
        self.text = functools.cache(self._text)
        self.folders: dict[str, str] = {}
        for entry in report.entries:
            if entry.name and _may_hold_credential(entry.name, entry.run.config if entry.run else entry.levels):
                self.folders[entry.name] = f"…-{entry.name.rpartition('-')[2]}"  # its id is enough to find it

    def report(self) -> Report:
        selection = self.original.selection
        factors = [Factor(factor.name, self.value(factor.name, factor.levels)) for factor in selection.factors]
        cleaned = replace(
            selection,
            factors=factors,
            entries=list(map(self.entry, selection.entries)),
            rungs=[
                replace(rung, levels=ArmId(self.settings(rung.levels)), run=self.run(rung.run))
                for rung in selection.rungs
            ],
            record=self.record(selection.record),
        )
        return replace(self.original, selection=cleaned)

    def entry(self, entry: Entry) -> Entry:
        return replace(
            entry,
            name=entry.name and self.folder(entry.name),
            levels=ArmId(self.settings(entry.levels)),
            detail=self.text(entry.detail),
            run=entry.run and self.run(entry.run),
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
            replace(job, levels=ArmId(self.settings(job.levels)), folder=job.folder and self.folder(job.folder))
            for job in record.jobs
        ]
        return replace(
            record,
            command=self.text(record.command),
            earlier_commands=list(map(self.text, record.earlier_commands)),
            axes=self.settings(record.axes),
            jobs=jobs,
            rates=[replace(search, levels=ArmId(self.settings(search.levels))) for search in record.rates],
        )

    def settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.value(key, value) for key, value in settings.items()}

    def value(self, key: str, value: Any) -> Any:
        """Two values of one key stay two, even where only their folders told them apart."""
        if isinstance(value, list | tuple):
            return type(value)(self.value(key, item) for item in value)
        if not isinstance(value, str) or key in (ARM, "tokenizer.symbols", "loss.ignore_symbols"):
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
    """An earlier lm named a run's folder after its levels as they were typed, a URL's query included."""
    hidden = (
        key for key, value in settings.items() if isinstance(value, str | list | tuple) and TAG.search(str(value))
    )
    return not TAG.search(folder) and any(f"{key.rpartition('.')[2]}_" in folder for key in hidden)
