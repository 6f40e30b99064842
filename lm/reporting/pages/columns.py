"""The columns of a report: what one is, and the measures of a run that every output lists."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from lm.console import one_line
from lm.reporting.collecting.arms import Arm, timed_in_turns
from lm.reporting.pages.wording import NOTHING, compact


@dataclass
class Column:
    """HTML, Markdown and W&B have room for all columns."""

    title: str
    cells: list[str]
    words: bool = False  # and not numbers
    in_terminal: bool = True
    in_latex: bool = True

    def __post_init__(self) -> None:
        self.title = one_line(self.title)
        self.cells = list(map(one_line, self.cells))


@dataclass
class Table:
    """Plain text, which each output lays out in its own way."""

    title: str
    columns: list[Column]
    caption: str = ""

    @property
    def rows(self) -> list[list[str]]:
        return [list(row) for row in zip(*(column.cells for column in self.columns), strict=True)]

    def row(self, index: int) -> dict[str, str]:
        return {column.title: column.cells[index] for column in self.columns}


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

    def column(self, arms: Collection[Arm]) -> Column | None:
        if self.timed and timed_in_turns(arms):
            title = self.title
            values = list(map(self.timed, arms))
        else:
            title = self.clock_title if self.timed else self.title
            values = [arm.mean(self.field) for arm in arms]
        cells = [NOTHING if value is None else self.shown(value) for value in values]
        return Column(title, cells, in_latex=self.in_latex) if title else None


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
