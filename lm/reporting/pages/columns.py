"""The measures of a run that every output lists."""

from collections.abc import Callable
from dataclasses import dataclass

from lm.reporting.collecting.arms import Arm
from lm.reporting.pages.wording import NOTHING, compact


@dataclass(frozen=True)
class Measure:
    """A field of result.json. runs.csv has it for each run, and report.json has each arm's mean."""

    field: str
    title: str | None = None  # of its column in "What a run costs", if it has one
    place: int = 0  # of that column
    in_latex: bool = False
    shown: Callable[[float], str] = compact
    timed: Callable[[Arm], float | None] | None = None  # for a time or a speed: from steps that were timed in turns
    clock_title: str | None = None  # where they were not; without it, there is no column then

    def cell(self, arm: Arm, in_turns: bool) -> dict[str, str]:
        """Its column's title and the arm's value, or nothing if it has no column."""
        title = self.clock_title if self.timed and not in_turns else self.title
        value = self.timed(arm) if self.timed and in_turns else arm.mean(self.field)
        return {title: NOTHING if value is None else self.shown(value)} if title else {}


SECONDS = Measure(
    "train_seconds", "Seconds", place=4, in_latex=True, timed=lambda arm: arm.seconds, clock_title="Clock seconds"
)

# A line here adds a column to the terminal, the documents, W&B, runs.csv, report.json and the data frames.
MEASURES = (
    Measure("best_val_bpb"),
    Measure("passes"),
    Measure("tokens_per_parameter"),
    Measure("counts_bpb"),
    Measure("counts_bpb_trained"),
    Measure("parameters", "Params", place=1, in_latex=True),
    Measure("flops_per_token", "FLOPs/token", place=5),
    Measure("tokens_per_second", "Train tok/s", place=6, timed=lambda arm: arm.timed_speed),
    Measure("decode_tokens_per_second"),
    Measure("peak_memory_bytes", "Peak MiB", place=8, shown=lambda size: f"{size / 2**20:,.0f}"),
    Measure("steps"),
    Measure("tokens", "Tokens", place=2, in_latex=True),
    SECONDS,
    Measure("flops", "FLOPs", place=3, in_latex=True),
)
