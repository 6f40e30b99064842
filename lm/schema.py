"""Every config key, with its type, default, kind and limits. Importing this needs no torch."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, get_type_hints

from lm.data.config import READING_KEYS, DataConfig, TokenizerConfig
from lm.errors import UserError, require, require_positive
from lm.keys import Kind, OneOf, Unit, flatten, marks_of, require_choices, within
from lm.model.config import ModelConfig
from lm.plugins.decorators import BUILT_IN_OPTIMIZERS

Settings = dict[str, Any]  # a config by dotted key

OPTIMIZERS = BUILT_IN_OPTIMIZERS
MOST_SIDE_BY_SIDE = 256
LARGEST_RANK = 1024
MOST_TOKENS_PER_STEP = 2**24


@dataclass
class LossConfig:
    z_loss: float = 1e-4
    sampled_tokens: int | None = None  # of the vocabulary, that training tells a target apart from; None: all
    chunk_tokens: Annotated[int | None, Kind.SPEED] = None  # None: what suits the device
    ignore_symbols: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)
    ignore_roles: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(0 <= self.z_loss < math.inf, "loss.z_loss", self.z_loss, "0 or more")
        require_positive("loss", self, "chunk_tokens")
        sampled = self.sampled_tokens
        require(sampled is None or sampled >= 64, "loss.sampled_tokens", sampled, "64 or more")


@dataclass
class OptimConfig:
    name: str = "muon"
    lr: float = 0.03
    adamw_lr_ratio: Annotated[float, Kind.OF_BUILT_IN_OPTIMIZERS] = 0.6
    momentum: Annotated[float, Kind.OF_BUILT_IN_OPTIMIZERS] = 0.75
    betas: Annotated[list[float], Kind.OF_BUILT_IN_OPTIMIZERS] = field(default_factory=lambda: [0.75, 0.95])
    weight_decay: Annotated[float, Kind.OF_BUILT_IN_OPTIMIZERS] = 0.1
    clip: float = 1.0  # 0 turns clipping off
    warmup: int = 10
    schedule: str = "wsd"  # a built-in one, or a plug-in's
    decay_fraction: float = 0.8
    final_lr_ratio: float = 0.0
    # These are the options of a plug-in's optimizer or schedule.
    options: Annotated[dict[str, Any], Kind.SECRET] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive("optim", self, "lr", "adamw_lr_ratio")
        two_betas = len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas)
        require(two_betas, "optim.betas", self.betas, "two numbers from 0 to below 1, such as [0.9,0.95]")
        require(0 <= self.momentum < 1, "optim.momentum", self.momentum, "from 0 to below 1")
        for name in "weight_decay", "clip", "warmup":
            require(0 <= getattr(self, name) < math.inf, f"optim.{name}", getattr(self, name), "0 or more")
        for name in "decay_fraction", "final_lr_ratio":
            require(0 <= getattr(self, name) <= 1, f"optim.{name}", getattr(self, name), "from 0 to 1")


@dataclass
class HardwareConfig:
    device: Annotated[str, OneOf("auto", "cpu", "gpu", "mps")] = "auto"
    devices: int = 1  # on each node
    nodes: int = 1
    precision: Annotated[str, OneOf("auto", "fp32", "bf16", "fp16")] = "auto"
    compile: Annotated[bool | str, Kind.SPEED] = "auto"
    threads: Annotated[int | None, Kind.SPEED] = None  # for each process; None: its share of the cores

    def __post_init__(self) -> None:
        require_choices("hardware", self)
        require(self.compile in ("auto", True, False), "hardware.compile", self.compile, "auto, true or false")
        require_positive("hardware", self, "devices", "nodes", "threads")

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


@dataclass
class TrainConfig:
    steps: Annotated[int | None, Kind.BUDGET, Unit("the number of steps", "step", "steps")] = 560
    epochs: Annotated[float | None, Kind.BUDGET, Unit("the passes over the text", "pass", "passes")] = None
    tokens: Annotated[int | None, Kind.BUDGET, Unit("the number of tokens", "token", "tokens")] = None
    flops: Annotated[float | None, Kind.BUDGET | Kind.COST, Unit("the compute", "FLOP", "FLOPs")] = None
    minutes: Annotated[float | None, Kind.BUDGET | Kind.COST, Unit("the training time", "minute", "minutes")] = None
    tokens_per_parameter: Annotated[
        float | None,
        Kind.BUDGET | Kind.COST,
        Unit("the tokens per parameter", "token per parameter", "tokens per parameter"),
    ] = None
    batch_size: int = 4
    batch_order: Annotated[int, Kind.OF_THE_START] = 0  # with the seed, it picks the order of the text
    micro_batch_size: Annotated[int | None, Kind.SPEED] = None  # None: what suits the device
    recompute: Annotated[bool, Kind.SPEED] = False
    log_every: Annotated[int, Kind.RECORDING] = 10
    eval_every: int | None = None  # None: four times a run, and at least every 1,000 steps
    save_every: Annotated[int | None, Kind.RECORDING] = None  # beside the save before each validation
    save_minutes: Annotated[float, Kind.RECORDING] = 3.0
    init_from: Annotated[str | None, Kind.PATH | Kind.RUN | Kind.INDIRECT] = None
    frozen: bool = False  # no weight trains, so only what ideas mix in can learn
    lora: int | None = None  # the rank of the adapters; None trains all the weights

    def __post_init__(self) -> None:
        require_positive("train", self, *BUDGETS, "batch_size", "micro_batch_size", "lora")
        require((self.lora or 0) <= LARGEST_RANK, "train.lora", self.lora, f"at most {LARGEST_RANK:,}")
        if (self.lora or self.frozen) and not self.init_from:
            key = "train.lora" if self.lora else "train.frozen"
            raise UserError(f"{key} adapts a trained model. Name one with train.init_from, or leave it out.")
        require(0 <= self.batch_order < 2**32, "train.batch_order", self.batch_order, "0 or more, and below 2^32")
        require_positive("train", self, "log_every", "eval_every", "save_every", "save_minutes")
        if sum(getattr(self, name) is not None for name in BUDGETS) != 1:
            raise UserError(f"A run has one budget. Set exactly one of {', '.join(BUDGET_KEYS)}.")


@dataclass
class RunConfig:
    root: Annotated[str, Kind.TEXT] = "runs"
    name: Annotated[str, Kind.TEXT] = "default"
    resume: Annotated[str | None, Kind.PATH | Kind.RUN] = None
    extend: Annotated[str | None, Kind.PATH | Kind.RUN] = None
    dry: bool = False
    jobs: int | str = 1  # how many of a sweep's jobs train side by side

    def __post_init__(self) -> None:
        is_count = self.jobs == "auto" or (isinstance(self.jobs, int) and 0 < self.jobs <= MOST_SIDE_BY_SIDE)
        require(is_count, "run.jobs", self.jobs, f"auto, or from 1 to {MOST_SIDE_BY_SIDE}")
        plain = self.name.strip(". ") and not set(self.name) & set("/\\")
        require(plain, "run.name", self.name, "the name of one folder; run.root says where it goes")


@dataclass
class WandbConfig:
    mode: Annotated[str, OneOf("offline", "online", "disabled")] = "offline"
    project: Annotated[str, Kind.TEXT] = "lm"
    entity: Annotated[str | None, Kind.TEXT] = None
    name: Annotated[str | None, Kind.TEXT] = None  # None: that of the run's folder
    notes: Annotated[str | None, Kind.TEXT] = None
    tags: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)
    samples: bool = False  # a sample can repeat the training text, so it is sent only on request

    def __post_init__(self) -> None:
        require_choices("wandb", self)
        require(all(0 < len(tag) <= 64 for tag in self.tags), "wandb.tags", self.tags, "tags of 1 to 64 characters")


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    hardware: Annotated[HardwareConfig, Kind.INDIRECT] = field(default_factory=HardwareConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: Annotated[RunConfig, Kind.SURROUNDINGS] = field(default_factory=RunConfig)
    wandb: Annotated[WandbConfig, Kind.RECORDING] = field(default_factory=WandbConfig)
    plugins: Annotated[list[str], Kind.SURROUNDINGS | Kind.TEXT] = field(default_factory=list)
    ideas: Annotated[dict[str, Any], Kind.SECRET] = field(default_factory=dict)  # each one that is on: its options
    # Each callback and logger has a `_target_`, and its arguments.
    callbacks: Annotated[dict[str, Any], Kind.SECRET] = field(default_factory=dict)
    loggers: Annotated[dict[str, Any], Kind.SURROUNDINGS | Kind.SECRET] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed", self.seed, "0 or more")
        batch_size = self.train.batch_size
        ranks = self.hardware.ranks
        require(batch_size % ranks == 0, "train.batch_size", batch_size, f"a multiple of the {ranks} devices")
        most = f"at most {MOST_TOKENS_PER_STEP // self.model.context:,}, which makes 2^24 tokens a step"
        require(self.tokens_per_step <= MOST_TOKENS_PER_STEP, "train.batch_size", batch_size, most)

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.model.context

    def with_budget(self, **budget: Any) -> "Config":
        budgets: dict[str, Any] = dict.fromkeys(BUDGETS) | budget
        return replace(self, train=replace(self.train, **budgets))


Marks = tuple[object, ...]


def _marks(section: Any, prefix: str = "", outer: Marks = ()) -> Iterator[tuple[str, Marks]]:
    for part in fields(section):
        marks = (*outer, *marks_of(part))
        if is_dataclass(part.default_factory):
            yield from _marks(part.default_factory, f"{prefix}{part.name}.", marks)
        else:
            yield prefix + part.name, marks


MARKS = dict(_marks(Config))  # by key


@functools.cache
def keys_of(kinds: Kind) -> tuple[str, ...]:
    """The keys that are of any of those kinds."""
    return tuple(key for key, marks in MARKS.items() if any(isinstance(mark, Kind) and mark & kinds for mark in marks))


def type_of(key: str) -> Any:
    kind: Any = Config
    for name in key.split("."):
        kind = get_type_hints(kind).get(name) if is_dataclass(kind) else Any
    return kind


def is_of(key: str, kinds: Kind) -> bool:
    """Whether the key is of any of those kinds. It may be one that the user names, such as loggers.NAME.OPTION."""
    return key in keys_of(kinds) or key.partition(".")[0] in keys_of(kinds)


BUDGET_KEYS = keys_of(Kind.BUDGET)
BUDGETS = tuple(key.removeprefix("train.") for key in BUDGET_KEYS)
UNITS = {key: mark for key, marks in MARKS.items() for mark in marks if isinstance(mark, Unit)}
PATH_KEYS = keys_of(Kind.PATH)
DEFAULTS = flatten(asdict(Config()))
# What a model passes on to a run that starts from it, beside its own model.* and ideas.
INHERITED_KEYS = (
    *("loss.ignore_roles", "loss.ignore_symbols", "tokenizer.symbols", "loss.z_loss", "train.batch_size"),
    *(f"data.{name}" for name in READING_KEYS),
)


def overridden(config: Any, overrides: Settings) -> Any:
    """A config, or a section or mapping in it, with these values of dotted keys. A new budget replaces the old one."""
    if overrides.keys() & BUDGET_KEYS:
        overrides = dict.fromkeys(BUDGET_KEYS) | overrides
    parts = config if isinstance(config, dict) else vars(config)
    changes = {key: value for key, value in overrides.items() if "." not in key}
    for name, part in parts.items():
        if inner := {key.removeprefix(f"{name}."): value for key, value in overrides.items() if within(key, name)}:
            changes[name] = overridden(part, inner)
    return config | changes if isinstance(config, dict) else replace(config, **changes)


def settings_of(config: Config | Mapping[str, Any]) -> Settings:
    """A config by dotted key, with `ideas.NAME` true for each idea that is on."""
    nested = asdict(config) if isinstance(config, Config) else config
    ideas = {f"ideas.{name}": True for name in nested.get("ideas") or {}}
    return DEFAULTS | ideas | flatten(nested)
