"""What a command asks for, before anything is known of the data or the hardware."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lm.config.composing.by_passes import Rules
from lm.config.precedence import Source
from lm.errors import UserError
from lm.runs.arm_id import ArmId, axes_of
from lm.runs.sweep_record import Question
from lm.schema import Config


@dataclass(frozen=True)
class RunSpec:
    config: Config
    choices: dict[str, str]  # of Hydra's groups
    arm: ArmId
    varied: dict[str, Any]  # what its own arm and axes set
    auto_rate: bool = False  # optim.lr=auto: config.optim.lr is where the search starts
    sources: dict[str, Source] = field(default_factory=dict)  # by key: what set it
    withheld_plugins: list[str] = field(default_factory=list)  # a stored config's, when it is only looked at
    by_passes: Rules = field(default_factory=dict)  # the keys that the planner fits to the run's length

    def gives(self, key: str) -> bool:
        """Whether the user has set it, in words or in a file, so that lm may not choose."""
        return key in self.sources and not self.sources[key].is_default


@dataclass(frozen=True)
class Sweep:
    specs: list[RunSpec]
    tuned: list[str]
    launcher_overrides: list[str]
    question: Question = field(default_factory=Question)
    afresh: bool = False  # under --config: train it again, whatever has finished under another run.name

    @classmethod
    def of(cls, specs: list[RunSpec], tuned: list[str], launcher_overrides: list[str]) -> "Sweep":
        """A level given twice counts once. Seeds go in turn, so that a sweep cut short still has whole pairs."""
        specs = list({(spec.arm, spec.config.seed): spec for spec in specs}.values())
        if any(spec.config.run != specs[0].config.run for spec in specs):
            raise UserError(
                "The arms set different run.* keys, but a sweep has one folder. Set those outside the arms."
            )
        seeds = list(dict.fromkeys(spec.config.seed for spec in specs))
        return cls(sorted(specs, key=lambda spec: seeds.index(spec.config.seed)), tuned, launcher_overrides)

    @property
    def axes(self) -> dict[str, list[Any]]:
        return axes_of([spec.arm for spec in self.specs])

    @property
    def folder(self) -> Path:
        return Path(self.specs[0].config.run.root, self.specs[0].config.run.name)
