"""One folder holds one question. A sweep that asks another goes to a folder beside it."""

import glob
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import filelock

from lm.config.request import Cell
from lm.console import say
from lm.errors import UserError
from lm.files import make_output_folder
from lm.launch.additions import added_to
from lm.launch.plan import Plan
from lm.launch.same_question import levels_on, other_question
from lm.runs.records import Damaged
from lm.runs.sweep_record import SweepRecord, read_sweep_record

LONGEST_SUFFIX = 40
LOCK = ".sweep.lock"  # held while a sweep runs


@dataclass(frozen=True)
class Home:
    """A sweep's folder, as it was found."""

    folder: Path
    asked_name: str | None  # the run.name that led here, if that is another
    earlier: SweepRecord | None

    def write_record(self, plan: Plan) -> None:
        record = added_to(self.earlier, plan) if self.earlier else plan.record
        replace(record, asked_name=self.asked_name).write(self.folder)


@contextmanager
def at_home(plan: Plan) -> Iterator[Home]:
    """Moves the plan into the folder that holds its question, or else into a free one. A dry run writes nothing."""
    asked = plan.request.folder
    home = _find_home(plan)
    if home.folder != asked:
        say(f"{asked} holds another question, so this sweep has a folder of its own: {home.folder}")
    _move(plan, home)
    if plan.request.cells[0].config.run.dry:
        yield home
        return
    make_output_folder(home.folder)
    lock = filelock.FileLock(home.folder / LOCK)
    with suppress(filelock.Timeout):  # another sweep of the same question has it
        lock.acquire(timeout=0)
    try:
        if not home.earlier:  # at once, since timing and trials can take long, and another sweep may start meanwhile
            home.write_record(plan)
        yield home
    finally:
        lock.release()


def _find_home(plan: Plan) -> Home:
    asked = plan.request.folder
    held = _record_in(asked)
    folders = [(asked, held)] if held else []
    folders += _siblings(asked)
    folders.sort(key=lambda found: plan.planner.command not in found[1].commands)
    for folder, record in folders:
        if not other_question(plan, folder, record):
            return Home(folder, record.asked_name, record)
    if held:
        return Home(_free_sibling(asked, other_question(plan, asked, held)), asked.name, None)
    return Home(asked, None, None)


def _record_in(folder: Path) -> SweepRecord | None:
    """None where the folder is free: no sweep has begun a run in it, and none is about to."""
    with suppress(Damaged):  # the sweep writes it again
        record = read_sweep_record(folder)
        if record and (_is_in_use(folder) or any(job.folder and (folder / job.folder).exists() for job in record.jobs)):
            return record
    return None


def _is_in_use(folder: Path) -> bool:
    if not (folder / LOCK).exists():
        return False
    with suppress(filelock.Timeout), filelock.FileLock(folder / LOCK, timeout=0):
        return False
    return True


def _siblings(asked: Path) -> Iterator[tuple[Path, SweepRecord]]:
    for folder in sorted(asked.parent.glob(f"{glob.escape(asked.name)}-*")):
        with suppress(UserError, OSError):  # another folder's damage is no reason to stop
            if (record := _record_in(folder)) and record.asked_name == asked.name:
                yield folder, record


def _free_sibling(asked: Path, difference: str) -> Path:
    suffix = re.sub(r"[^\w.+-]+", "_", difference)[:LONGEST_SUFFIX].strip("_.")
    names = (f"{asked.name}-{suffix}" + (f"-{number}" if number > 1 else "") for number in itertools.count(1))
    return next(folder for folder in map(asked.with_name, names) if not _record_in(folder))


def _move(plan: Plan, home: Home) -> None:
    """A command that names one level of an axis gets that axis too."""
    axes = home.earlier.axes if home.earlier else plan.request.axes
    if home.folder == plan.request.folder and list(axes) == list(plan.request.axes):
        return

    def moved(cell: Cell) -> Cell:
        config = replace(cell.config, run=replace(cell.config.run, name=home.folder.name))
        levels = levels_on(cell, axes)
        varied = cell.varied | {axis: level for axis, level in levels.items() if axis not in cell.levels}
        return replace(cell, config=config, levels=levels, varied=varied)

    cells = list(map(moved, plan.request.cells))
    given = {axis: list({repr(cell.levels[axis]): cell.levels[axis] for cell in cells}.values()) for axis in axes}
    plan.request = replace(plan.request, cells=cells, axes=given)
    plan.cells = list(map(moved, plan.cells))
    plan.update()
