"""What a command asks for, before anything is known of the data or the hardware."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeGuard

from lm.config.composing.auto import Recipe
from lm.config.composing.by_passes import Rules
from lm.config.keys import QUESTION_KEYS, canonical, typed
from lm.config.precedence import Rank, Source, Winners
from lm.errors import UserError, require, require_choice
from lm.keys import AUTO
from lm.schema import Config, RunConfig
from lm.storage.arm_id import ArmId, axes_of
from lm.storage.sweep_record import Question

METRICS = "final", "best"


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
    recipe: Recipe | None = None  # model=auto's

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
        return self.with_config(self.config.with_budget(steps=steps), "train.steps")

    def with_config(self, config: Config, *settled: str) -> "RunSpec":
        """The `settled` keys count as given."""
        sources = self.sources | dict.fromkeys(settled, Source("the sweep", Rank.AXIS))
        return replace(self, config=config, sources=sources)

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

    def on_seeds(self, seeds: Iterable[int]) -> "Sweep":
        arms = {spec.arm: replace(spec, auto_seed=False) for spec in self.specs}.values()
        specs = [spec.with_seed(seed) for seed in seeds for spec in arms]
        return replace(self, specs=specs, question=replace(self.question, auto_seeds=False))


def read_question(winners: Winners, axes: Mapping[str, str]) -> Question:
    """`axes` gives the name of each axis, by the key that was swept."""
    values: dict[str, Any] = {}
    for key in QUESTION_KEYS:
        if setting := winners.get(key):
            if setting.swept:
                listed = ",".join(map(str, setting.levels))
                cure = f"Write '{key}=[{listed}]'." if key == "ablation.ladder" else "Give one value."
                raise UserError(f"{key} cannot be swept. {cure}")
            if setting.value is not None:
                values[key.removeprefix("ablation.")] = setting.value

    metric = values.get("metric", "final")
    margin = values.get("margin")
    ladder = values.get("ladder", [])
    require_choice("ablation.metric", metric, METRICS)
    is_margin = margin is None or (_is_number(margin) and margin >= 0)
    require(is_margin, "ablation.margin", margin, "0 or more, in bits per byte")
    rungs = ladder if isinstance(ladder, list) else [ladder]
    are_multiples = all(_is_number(rung) and rung > 0 for rung in rungs)
    require(are_multiples, "ablation.ladder", ladder, "a list of multiples above 0, such as [0.5,1,2]")
    auto_seeds = "seed" in winners and winners["seed"].levels == [AUTO]
    margin = None if margin is None else float(margin)
    confirms = values.get("confirms", [])
    are_runs = isinstance(confirms, list) and all(isinstance(run, str) and run for run in confirms)
    require(are_runs, "ablation.confirms", confirms, "a list of two runs, as a report's confirm.yaml has it")
    minutes = values.get("minutes")
    require(minutes is None or (_is_number(minutes) and minutes > 0), "ablation.minutes", minutes, "above 0")
    require(not (minutes and confirms), "ablation.minutes", minutes, "unset in a confirmation, which runs as it is")
    return Question(
        by=_by(values.get("by"), axes),
        metric=metric,
        margin=margin,
        ladder=sorted(set(map(float, rungs))),
        auto_seeds=auto_seeds,
        confirms=list(map(typed, confirms)),
        minutes=minutes,
    )


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _by(key: object, axes: Mapping[str, str]) -> str | None:
    if key is None:
        return None
    name = axes.get(canonical(str(key)), canonical(str(key)))
    if name not in axes.values():
        cure = f"Choose one of {', '.join(axes.values())}" if axes else f"Sweep it, as in {key}=A,B"
        raise UserError(f"ablation.by={key} is not an axis of this sweep. {cure}, or remove it with '~ablation.by'.")
    return name


def check_grid(grid: Winners) -> None:
    """Refuse what one arm cannot have."""
    for key, setting in grid.items():
        if not setting.levels:
            raise UserError(f"The sweep over {key} has no levels. Give at least one.")
        if key.startswith("run.") and setting.swept:
            raise UserError(
                f"{key} cannot be swept, since a sweep has one folder. Give one value; quote any comma in it."
            )
        if key in ("seed", "optim.lr") and setting.swept and AUTO in setting.levels:
            raise UserError(f"{key}=auto cannot be one level among others. Write {key}=auto alone, or list numbers.")
        is_of_sweep = key in QUESTION_KEYS or (key == "seed" and setting.value == AUTO)
        if is_of_sweep and setting.source.rank == Rank.ARM:
            raise UserError(f"{key}={setting.value}{setting.source.where} concerns every arm. Set it outside the arms.")
