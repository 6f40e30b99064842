"""What a command asks for, before anything is known of the data or the hardware."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.config.schema import Config
from lm.errors import UserError


@dataclass(frozen=True)
class Cell:
    config: Config
    choices: dict[str, str]  # of Hydra's groups
    levels: dict[str, Any]  # on every axis but the seed
    varied: dict[str, Any]  # what its own arm and axes set


@dataclass(frozen=True)
class Request:
    cells: list[Cell]
    axes: dict[str, list[Any]]  # the baseline first
    tuned: list[str]
    launcher_overrides: list[str]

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
