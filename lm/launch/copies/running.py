"""Training a sweep's copies, in a folder that holds them and nothing else."""

import glob
import itertools
from contextlib import suppress
from pathlib import Path

from lm.console import say
from lm.launch.copies.choosing import Design
from lm.launch.copies.real_sweep import RealSweep, launcher_of, size_of
from lm.launch.copies.scaling import fair_copies
from lm.launch.folders.home import at_home, folders_beside
from lm.launch.planning.plan import Plan
from lm.launch.running.plans import carry_out
from lm.reporting.pages.forecast import passes_over
from lm.reporting.pages.wording import compact
from lm.storage.folder import DAMAGE
from lm.storage.scales_record import ScalesRecord, Size, holds_copies, read_scales_record


def find_folder(real: RealSweep) -> tuple[Path, ScalesRecord | None]:
    """The one that has this sweep's copies, with its record, or else a free one."""
    asked = real.asked.folder
    for folder in asked, *sorted(asked.parent.glob(f"{glob.escape(asked.name)}-copies*")):
        with suppress(*DAMAGE):  # another folder's damage is no reason to stop
            if holds_copies(folder) and (record := read_scales_record(folder)).question == real.question:
                return folder, record
    return next(filter(_is_free, itertools.chain([asked], folders_beside(asked, "copies")))), None


def _is_free(folder: Path) -> bool:
    return not (holds_copies(folder) or (folder / "sweep.json").exists() or any(folder.glob("*/manifest.json")))


def plan_copies(real: RealSweep, design: Design, folder: Path) -> tuple[ScalesRecord, list[Plan]]:
    plans = [real.plan_of(copy, design.seeds, folder) for copy in design.copies]
    record = ScalesRecord(
        command=real.command,
        question=real.question,
        minutes=design.minutes,
        seeds=design.seeds,
        real=size_of(real.plan),
        copies=[real.describe(copy, plan) for copy, plan in zip(design.copies, plans, strict=True)],
        next_step=design.next_step,
    )
    _describe(record, folder)
    return record, plans


def plans_again(real: RealSweep, record: ScalesRecord, folder: Path) -> list[Plan]:
    _describe(record, folder)
    scales = [copy.scale for copy in record.copies]
    return [real.plan_of(copy, record.seeds, folder) for copy in fair_copies(real.plan) if copy.scale in scales]


def train_copies(plans: list[Plan]) -> int:
    """Returns how many jobs were new."""
    new_jobs = 0
    for number, plan in enumerate(plans, 1):
        say(f"\nCopy {number} of {len(plans)}")
        with at_home(plan) as home:
            new_jobs += carry_out(plan, home, launcher_of(plan))
    return new_jobs


def _describe(record: ScalesRecord, folder: Path) -> None:
    say(f"The real runs: {_in_words(record.real)}. That sweep takes {compact(record.real.flops)} FLOPs.")
    say(f"In its place, lm trains {len(record.copies)} scaled-down copies on {len(record.seeds)} seeds, in {folder}:")
    for copy in record.copies:
        say(f"  {_in_words(copy.size)}")
    say(f"The copies take {compact(sum(copy.size.flops for copy in record.copies))} FLOPs.")


def _in_words(size: Size) -> str:
    shape = f"{size.layers} layers of width {size.width}"
    return f"{compact(size.parameters)} parameters ({shape}), {passes_over(size)}, in {size.steps:,} steps"
