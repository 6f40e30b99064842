"""What a command asks for, before anything is known of the data or the hardware."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lm.config.composing.by_passes import Rules
from lm.config.precedence import Rank, Source
from lm.runs.arm_id import ArmId, axes_of
from lm.runs.sweep_record import Question
from lm.schema import Config, RunConfig


@dataclass(frozen=True)
class RunSpec:
    """One run, as the words describe it."""

    config: Config
    choices: dict[str, str]  # of Hydra's groups
    arm: ArmId
    varied: dict[str, Any]  # what its own arm and axes set
    auto_rate: bool = False  # optim.lr=auto: config.optim.lr is where the search starts
    auto_seed: bool = False
    sources: dict[str, Source] = field(default_factory=dict)  # by key: what set it
    withheld_plugins: list[str] = field(default_factory=list)  # a stored config's, when it is only looked at
    by_passes: Rules = field(default_factory=dict)  # the keys that the planner fits to the run's length

    @property
    def automatic_keys(self) -> list[str]:
        """Those whose values lm chooses."""
        keys = []
        if self.auto_rate:
            keys.append("optim.lr")
        if self.auto_seed:
            keys.append("seed")
        return [*keys, *self.by_passes]

    def with_seed(self, seed: int) -> "RunSpec":
        return replace(self, config=replace(self.config, seed=seed))

    def with_rate(self, rate: float) -> "RunSpec":
        return replace(self, config=replace(self.config, optim=replace(self.config.optim, lr=rate)))

    def with_steps(self, steps: int) -> "RunSpec":
        sources = self.sources | {"train.steps": Source("the sweep", Rank.AXIS)}
        return replace(self, config=self.config.with_budget(steps=steps), sources=sources)

    def gives(self, key: str) -> bool:
        """Whether the user has set it, in words or in a file, so that lm may not choose."""
        return key in self.sources and not self.sources[key].is_default


@dataclass(frozen=True)
class Sweep:
    """All the runs that a command asks for, and the question about them. A single run is a sweep of one."""

    specs: list[RunSpec]
    tuned: list[str]
    launcher_overrides: list[str]
    question: Question = field(default_factory=Question)
    afresh: bool = False  # under --config: train it again, whatever has finished under another run.name

    @property
    def axes(self) -> dict[str, list[Any]]:
        return axes_of([spec.arm for spec in self.specs])

    @property
    def run(self) -> RunConfig:
        """The `run.*` keys, which all its runs share."""
        return self.specs[0].config.run

    @property
    def folder(self) -> Path:
        return Path(self.run.root, self.run.name)
