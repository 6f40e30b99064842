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
from lm.errors import UserError
from lm.keys import AUTO, as_list, as_typed
from lm.schema import Config, RunConfig, Settings, overridden
from lm.storage.listing import one_run
from lm.storage.records import ArmId, Manifest, Variant, axes_of, distinct
from lm.storage.sweep_record import Interval, Question, Search

Positive = Annotated[float, Field(gt=0, lt=math.inf)]
# Each ablation.* key has its type, and the words that describe that type in a message.
QUESTION_FIELDS: dict[str, tuple[Any, str]] = {
    "by": (str, "a key that is swept"),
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
    """One run, as the command describes it."""

    config: Config
    auto_rate: bool  # With optim.lr=auto, the search starts at config.optim.lr.
    sources: dict[str, Source]  # This says where each key was set.
    withheld_plugins: list[str]  # A stored config names these, and they are not run unless it is trained.
    by_passes: Rules  # The planner fits these keys to the run's length.
    choices: dict[str, str] = field(default_factory=dict)  # This is the option of each group.
    arm: ArmId = field(default_factory=ArmId)
    varied: Settings = field(default_factory=dict)  # These are the values that its arm and its axes set.
    intervals: dict[str, Interval] = field(default_factory=dict)  # `n_trials` trials search these keys.
    n_trials: int = 0
    auto_seed: bool = False
    recipe: Recipe | None = None  # This is what model=auto chose.
    variant: Variant = field(default_factory=Variant)  # This says how lm derived it from another run, if it did.
    original: Manifest | None = None  # In a replay, this describes the stored run.
    search: Search | None = None  # In a replay, this search tuned the stored run.

    @property
    def searched(self) -> list[str]:
        """The keys whose values a search chooses."""
        return ["optim.lr"] if self.auto_rate else list(self.intervals)

    @property
    def automatic_keys(self) -> list[str]:
        """The keys whose values lm chooses."""
        earlier = [key for key in self.original.automatic if key != "seed"] if self.original else []
        return distinct([*self.searched, *["seed"] * self.auto_seed, *self.by_passes, *earlier])

    def with_seed(self, seed: int) -> "RunSpec":
        return replace(self, config=replace(self.config, seed=seed))

    def with_values(self, values: Settings) -> "RunSpec":
        """Set these keys. They then count as set by the user, so lm will not choose or fit them again."""
        return replace(
            self,
            config=overridden(self.config, values),
            sources=self.sources | dict.fromkeys(values, Source("the sweep", Rank.AXIS)),
            by_passes={key: rule for key, rule in self.by_passes.items() if key not in values},
        )

    def gives(self, key: str) -> bool:
        """Whether the user has set the key, on the command line or in a file."""
        return key in self.sources and not self.sources[key].is_default


@dataclass(frozen=True)
class Sweep:
    """All the runs that a command asks for, and the question that its report answers. It may have only one run."""

    specs: list[RunSpec]
    tuned: list[str]
    launcher_overrides: list[str]
    question: Question
    afresh: bool  # With --config, the runs train again even if they have finished under another run.name.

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
    """Read the `ablation.*` keys. `axes` gives the name of each axis, by the key that was swept."""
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
    if question.minutes and question.confirms:
        raise UserError("A confirmation always trains at its full size. Leave out ablation.minutes.")
    by = question.by and axes.get(canonical(question.by), canonical(question.by))
    if by is not None and by not in axes.values():
        hint = f"Choose one of {', '.join(axes.values())}" if axes else f"Sweep it, as in {by}=A,B"
        raise UserError(f"ablation.by={by} is not an axis of this sweep. {hint}, or remove it with '~ablation.by'.")
    file = resolved["ablation.confirms"].source.file if question.confirms else None
    beside = file.parent if file else Path()
    return replace(
        question,
        by=by,
        ladder=sorted(set(as_list(question.ladder))),
        auto_seeds=value_of(resolved, "seed") == AUTO,
        confirms=[str(one_run(os.path.normpath(beside / typed(run)))) for run in question.confirms],
    )
