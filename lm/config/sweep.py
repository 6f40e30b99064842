"""What a command asks for, before anything is known of the data or the hardware."""

import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from lm.config.auto import Recipe, Rules
from lm.config.settings import Rank, Resolved, Source, canonical, typed, value_of
from lm.errors import UserError, require
from lm.keys import AUTO, as_typed
from lm.schema import Config, RunConfig, Settings, overridden
from lm.storage.listing import one_run
from lm.storage.records import ArmId, Manifest, Variant, axes_of, distinct
from lm.storage.sweep_record import Interval, Question, Search

Positive = Annotated[float, Field(gt=0, lt=math.inf)]
# Each has its type, and what a message calls that type.
QUESTION_FIELDS: dict[str, tuple[Any, str]] = {
    "by": (str, "an axis of this sweep"),
    "metric": (Literal["final", "best"], "one of final, best"),
    "margin": (Annotated[float, Field(ge=0, lt=math.inf)], "0 or more, in the score's unit"),
    "score": (str, "the name of a measure"),
    "better": (Literal["lower", "higher"], "one of lower, higher"),
    "ladder": (Positive | list[Positive], "a list of multiples above 0, such as [0.5,1,2]"),
    "confirms": (list[Annotated[str, Field(min_length=1)]], "a list of two runs, as a report's confirm.yaml has it"),
    "minutes": (Positive, "above 0"),
}


@dataclass(frozen=True)
class RunSpec:
    """A spec is one run, as the command describes it."""

    config: Config
    choices: dict[str, str]  # of Hydra's groups
    arm: ArmId
    varied: dict[str, Any]  # what its own arm and axes set
    auto_rate: bool = False  # optim.lr=auto: config.optim.lr is where the search starts
    intervals: dict[str, Interval] = field(default_factory=dict)  # the same for any key, with `n_trials` to search them
    n_trials: int = 0
    auto_seed: bool = False
    sources: dict[str, Source] = field(default_factory=dict)  # by key: what set it
    withheld_plugins: list[str] = field(default_factory=list)  # a stored config's, when it is only looked at
    by_passes: Rules = field(default_factory=dict)  # the keys that the planner fits to the run's length
    recipe: Recipe | None = None  # model=auto's
    variant: Variant = field(default_factory=Variant)  # how lm derived it, if it did
    original: Manifest | None = None  # of the stored run that it replays
    search: Search | None = None  # that tuned that run

    @property
    def searched(self) -> list[str]:
        """The keys whose values trials choose."""
        return ["optim.lr"] if self.auto_rate else list(self.intervals)

    @property
    def automatic_keys(self) -> list[str]:
        """The keys whose values lm chooses."""
        earlier = [key for key in self.original.automatic if key != "seed"] if self.original else []
        return distinct([*self.searched, *["seed"] * self.auto_seed, *self.by_passes, *earlier])

    def tuned_to(self, values: Settings) -> "RunSpec":
        still_fitted = {key: rule for key, rule in self.by_passes.items() if key not in values}
        return replace(self, by_passes=still_fitted).with_config(overridden(self.config, values), *values)

    def with_seed(self, seed: int) -> "RunSpec":
        return replace(self, config=replace(self.config, seed=seed))

    def with_config(self, config: Config, *settled: str) -> "RunSpec":
        """The `settled` keys count as given."""
        sources = self.sources | dict.fromkeys(settled, Source("the sweep", Rank.AXIS))
        return replace(self, config=config, sources=sources)

    def gives(self, key: str) -> bool:
        """Whether the user has set it, on the command line or in a file, so that lm may not choose."""
        return key in self.sources and not self.sources[key].is_default


@dataclass(frozen=True)
class Sweep:
    """A sweep is all the runs that a command asks for, with the question about them. It may have just one."""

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


def read_question(resolved: Resolved, axes: Mapping[str, str]) -> Question:
    """The question that the `ablation.*` keys ask. `axes` gives the name of each axis, by the key that was swept."""
    values = {}
    for name, (kind, expected) in QUESTION_FIELDS.items():
        key = f"ablation.{name}"
        setting = resolved.get(key)
        if setting and setting.swept:
            hint = f"Write '{key}={as_typed(setting.levels)}'." if name == "ladder" else "Give one value."
            raise UserError(f"{key} cannot be swept. {hint}")
        if setting and setting.value is not None:
            try:
                values[name] = TypeAdapter(kind).validate_python(setting.value, strict=True)
            except ValidationError:
                raise UserError(f"{key}={setting.value} is not valid: it must be {expected}.") from None
    question = Question(**values)
    ladder = question.ladder if isinstance(question.ladder, list) else [question.ladder]
    minutes = question.minutes
    require(
        not (minutes and question.confirms), "ablation.minutes", minutes, "unset in a confirmation, which runs as it is"
    )
    file = resolved["ablation.confirms"].source.file if question.confirms else None
    beside = file.parent if file else Path()
    return replace(
        question,
        by=_by(question.by, axes),
        ladder=sorted(set(ladder)),
        auto_seeds=value_of(resolved, "seed") == AUTO,
        confirms=[str(one_run(os.path.normpath(beside / typed(run)))) for run in question.confirms],
    )


def _by(key: str | None, axes: Mapping[str, str]) -> str | None:
    if key is None:
        return None
    name = axes.get(canonical(key), canonical(key))
    if name not in axes.values():
        hint = f"Choose one of {', '.join(axes.values())}" if axes else f"Sweep it, as in {key}=A,B"
        raise UserError(f"ablation.by={key} is not an axis of this sweep. {hint}, or remove it with '~ablation.by'.")
    return name
