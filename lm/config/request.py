"""What a command asks for, before anything is known of the data or the hardware."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm.config.by_passes import Rules
from lm.config.precedence import Source
from lm.config.schema import Config
from lm.errors import UserError
from lm.runs.sweep_record import Question


@dataclass(frozen=True)
class Cell:
    config: Config
    choices: dict[str, str]  # of Hydra's groups
    levels: dict[str, Any]  # on every axis but the seed
    varied: dict[str, Any]  # what its own arm and axes set
    auto_rate: bool = False  # optim.lr=auto: config.optim.lr is where the search starts
    sources: dict[str, Source] = field(default_factory=dict)  # by key: what set it
    withheld_plugins: list[str] = field(default_factory=list)  # a stored config's, when it is only looked at
    by_passes: Rules = field(default_factory=dict)  # the keys that the planner fits to the run's length

    def gives(self, key: str) -> bool:
        """Whether the user has set it, in words or in a file, so that lm may not choose."""
        return key in self.sources and not self.sources[key].is_default


@dataclass(frozen=True)
class Request:
    cells: list[Cell]
    axes: dict[str, list[Any]]  # the baseline first
    tuned: list[str]
    launcher_overrides: list[str]
    question: Question = field(default_factory=Question)
    afresh: bool = False  # under --config: train it again, whatever has finished under another run.name

    @classmethod
    def of(cls, cells: list[Cell], tuned: list[str], launcher_overrides: list[str]) -> "Request":
        """A level given twice counts once. Seeds go in turn, so that a sweep cut short still has whole pairs."""
        distinct = {repr((cell.levels, cell.config.seed)): cell for cell in cells}.values()
        axes = {key: list({repr(c.levels[key]): c.levels[key] for c in cells}.values()) for key in cells[0].levels}
        if any(cell.config.run != cells[0].config.run for cell in cells):
            raise UserError(
                "The arms set different run.* keys, but a sweep has one folder. Set those outside the arms."
            )
        seeds = list(dict.fromkeys(cell.config.seed for cell in cells))
        return cls(sorted(distinct, key=lambda cell: seeds.index(cell.config.seed)), axes, tuned, launcher_overrides)

    @property
    def folder(self) -> Path:
        return Path(self.cells[0].config.run.root, self.cells[0].config.run.name)
