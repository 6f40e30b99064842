"""The keys that a command may set, and which setting wins. A run's settings are layers, and a later layer wins."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.keys import is_option_of, owner, within
from lm.plugins.decorators import BUILT_IN_SCHEDULES
from lm.schema import BUDGET_KEYS, DEFAULTS, Config
from lm.storage.folder import GROUPS

KEYS = tuple(DEFAULTS)
SECTIONS = tuple(asdict(Config()))
TARGET_SECTIONS = "callbacks", "loggers"  # These are also groups, of which several options can be chosen at once.
OPTIMIZER_OPTIONS = "optim.options"
OPEN_SECTIONS = "ideas", *TARGET_SECTIONS, OPTIMIZER_OPTIONS  # The user names the keys in these.
QUESTION_KEYS = tuple(
    f"ablation.{name}" for name in ("by", "score", "better", "metric", "margin", "ladder", "confirms", "minutes")
)
RUNS = "ablation.runs"  # Only a file can set this.
SWEEP_KEYS = "experiment", "ablation.arms", "ablation.tuned", "ablation.own_ideas", *QUESTION_KEYS


def literal(value: Any) -> Any:
    """Escape every "${", so that OmegaConf leaves it as text. Backslashes before it must be doubled."""
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def typed(text: str) -> str:
    """Undo `literal`, to get the text as it was typed."""
    return re.sub(r"(?<!\\)((?:\\\\)*+)\\\$\{", lambda found: found[1][::2] + "${", text)


def canonical(key: str) -> str:
    """optim.OPTION is short for optim.options.OPTION."""
    is_short = within(key, "optim") and key.count(".") == 1 and key not in DEFAULTS and key != OPTIMIZER_OPTIONS
    return key.replace("optim", OPTIMIZER_OPTIONS, 1) if is_short else key


def dotted(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Like `flatten`, but an option's or argument's value stays whole, and `ideas: {NAME: {}}` turns that idea on."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        key = canonical(f"{prefix}{name}")
        if not isinstance(value, Mapping) or is_option_of(key, *OPEN_SECTIONS):
            flat[key] = value
        elif value or not within(key, "ideas", *TARGET_SECTIONS):
            flat |= dotted(value, f"{key}.")
        else:
            flat[key] = True if within(key, "ideas") else {}
    return flat


def is_key(key: str) -> bool:
    return key in DEFAULTS or (within(key, *OPEN_SECTIONS) and all(key.split(".")))


def is_switch(key: str) -> bool:
    """Whether it is `ideas.NAME`, which turns an idea on or off."""
    return within(key, "ideas") and key == owner(key)


def unknown_key(key: str, where: str = "", also: Iterable[str] = ()) -> UserError:
    known = [*KEYS, *GROUPS, *TARGET_SECTIONS, *SWEEP_KEYS, *also]
    similar = [k for k in known if k.endswith(f".{key}") or within(k, key)]
    similar = similar or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {' or '.join(similar)}?" if similar else "`python -m lm.train --cfg job` lists them all."
    if key == "ideas":
        hint = "Turn an idea on with ideas.NAME=true; `lm ideas` lists them."
    elif key == OPTIMIZER_OPTIONS:
        hint = f"Set one option at a time, as {OPTIMIZER_OPTIONS}.OPTION=value."
    elif key in known:
        hint = "It cannot be set there. Give it on the command line."
    return UserError(f"There is no key '{key}'{where}. {hint}")


class Rank(IntEnum):
    """The kinds of source, from the weakest to the strongest."""

    DEFAULT_OPTION = 0  # the option that a group has unless another is chosen
    STARTING_MODEL = 1  # train.init_from
    CHOSEN_OPTION = 2
    EXPERIMENT = 3  # or a stored config
    AXIS = 4
    ARM = 5
    COMMAND_LINE = 6


@dataclass(frozen=True, eq=False)
class Source:
    """Where a setting comes from, such as a file or the command line."""

    name: str
    rank: Rank
    file: Path | None = None
    stored: bool = False  # It came with a run or a model, so its plug-ins run only in order to train.
    complete: bool = False  # It lists every key, whether or not anyone set it.
    is_default: bool = False  # Its values are lm's, and not the user's.
    chosen_by: Rank = Rank.DEFAULT_OPTION  # For a group's option, this is the rank of the setting that chose it.

    @property
    def is_option(self) -> bool:
        return self.rank in (Rank.DEFAULT_OPTION, Rank.CHOSEN_OPTION)

    @property
    def where(self) -> str:
        """The phrase that follows a key in a message."""
        return "" if self.rank == Rank.COMMAND_LINE else f" in {self.name}"


REMOVE: Any = object()  # This is the value of `~key`.


@dataclass(frozen=True, eq=False)
class Setting:
    """One `key=value`, or `key=a,b`, from the command line or a file."""

    key: str
    levels: list[Any]  # More than one makes the key an axis of a sweep.
    source: Source
    pinned: int | None = None  # This is the index of the level that one run has.

    @property
    def value(self) -> Any:
        return self.levels[self.pinned or 0] if self.levels else None

    @property
    def swept(self) -> bool:
        return len(self.levels) > 1

    @property
    def removes(self) -> bool:
        is_entry = within(self.key, *TARGET_SECTIONS) and self.key == owner(self.key)
        return self.value is REMOVE or (is_entry and not self.swept and self.value in (None, False))

    @property
    def is_budget(self) -> bool:
        return self.key in BUDGET_KEYS and bool(any(self.levels) if self.pinned is None else self.value)


Resolved = dict[str, Setting]  # This has the setting that wins for each key, with the weakest first.


class Layers:
    """All the settings of one run. A later layer beats an earlier one, and the overrides come last."""

    def __init__(self, overrides: list[Setting]) -> None:
        self.default_options: list[Setting] = []
        self.starting_model: list[Setting] = []
        self.chosen_options: list[Setting] = []
        self.fitted: list[Setting] = []
        self.overrides = overrides  # These are the experiment's values and axes, the arm, and then the command line.
        self.choices: dict[str, str] = {}  # These are the names of the chosen options, by group.

    @property
    def defaults(self) -> list[Setting]:
        """The layers below the overrides, in their order."""
        return [*self.default_options, *self.starting_model, *self.chosen_options, *self.fitted]

    def resolve(self) -> Resolved:
        overrides = self.overrides
        # An option that is chosen after the experiment beats the experiment's values, for the keys that it sets.
        keys = {setting.key for setting in self.chosen_options if setting.source.chosen_by > Rank.EXPERIMENT}
        if "optim.name" in keys:
            keys.add("optim.lr")
        if keys.intersection(BUDGET_KEYS):
            keys.update(BUDGET_KEYS)
        beaten = {key for key in keys if (last := latest(overrides, key)) and last.source.rank == Rank.EXPERIMENT}
        # `~key` goes back to the option's value, so the setting that it removes must not replace that value first.
        beaten |= {s.key for s in overrides if not latest(overrides, s.key)} & (DEFAULTS.keys() - BUDGET_KEYS)
        resolved = resolve(self.defaults + [s for s in overrides if s.key not in beaten or s.removes])

        # An optimizer's options are dropped when a later source chooses another optimizer.
        final = {key: resolved[key].value for key in ("optim", "optim.name") if key in resolved}
        stale = {s.source for s in overrides if s.key in final and s.value != final[s.key] and not s.removes}
        stale -= {resolved[key].source for key in final}
        schedule = resolved.get("optim.schedule")
        if schedule and schedule.value not in BUILT_IN_SCHEDULES:
            stale.discard(schedule.source)  # The options may be the schedule's.
        return {key: s for key, s in resolved.items() if not (within(key, OPTIMIZER_OPTIONS) and s.source in stale)}

    @property
    def given_keys(self) -> set[str]:
        """The keys that the user has set, on the command line or in a file."""
        return {key for key, setting in self.resolve().items() if not setting.source.is_default}

    def fill_in(self, values: Mapping[str, Any], name: str) -> None:
        """Add the values that lm has fitted to the run, except for the keys that the user has set."""
        given = self.given_keys
        source = Source(name, Rank.CHOSEN_OPTION, is_default=True)
        self.fitted += [setting for setting in settings_from(values, source) if setting.key not in given]


def resolve(settings: Iterable[Setting]) -> Resolved:
    """Apply the settings in their order, so that the later wins."""
    resolved: Resolved = {}
    for setting in settings:
        for key in displaced_by(setting, resolved):
            del resolved[key]
        if setting.removes:
            continue
        resolved.pop(setting.key, None)
        resolved[setting.key] = setting
        if is_option_of(setting.key, "ideas"):
            # An option turns its idea on, unless the idea is being swept, or the same source switches it off.
            idea = owner(setting.key)
            switch = resolved.get(idea)
            if not (switch and (switch.swept or switch.source is setting.source)):
                resolved[idea] = Setting(idea, [True], setting.source)
    return resolved


def displaced_by(setting: Setting, resolved: Resolved) -> list[str]:
    """Return the keys that this setting removes or replaces."""
    if setting.removes:
        # `~key` goes back to a preset's value, but it can remove a preset's idea or callback.
        removable = [key for key in resolved if within(key, *OPEN_SECTIONS) or not resolved[key].source.is_option]
        gone = [key for key in removable if within(f"{key}.", setting.key)]
        lost_budget = any(resolved[key].is_budget for key in gone)
        return [key for key in resolved if key in gone or (lost_budget and key in BUDGET_KEYS)]
    if setting.is_budget:
        return [key for key in BUDGET_KEYS if key in resolved and resolved[key].source is not setting.source]
    if setting.key in TARGET_SECTIONS:  # A stored config does not say which of its entries came from the group.
        return [key for key, earlier in resolved.items() if within(key, setting.key) and earlier.source.complete]
    return []


def latest(settings: Sequence[Setting], key: str) -> Setting | None:
    """Return the setting that wins for one key. This is for keys that are needed before the rest can be resolved."""
    for setting in reversed(settings):
        if setting.key == key or (setting.removes and within(key, setting.key)):
            return None if setting.removes else setting
    return None


def value_of(resolved: Resolved, key: str) -> Any:
    return resolved[key].value if key in resolved else DEFAULTS[key]


def settings_from(values: Mapping[str, Any], source: Source) -> list[Setting]:
    return [Setting(key, [value], source) for key, value in values.items()]
