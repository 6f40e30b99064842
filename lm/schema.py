"""Every config key, with its type, default, kind and limits. Importing this needs no torch.

The comment above a field is the key's description in the manual, to which `make docs` copies it.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, is_dataclass, replace
from typing import Annotated, Any, get_type_hints

from lm.data.config import READING_KEYS, DataConfig, TokenizerConfig
from lm.errors import UserError, require, require_positive
from lm.keys import Kind, OneOf, Unit, flatten, marks_of, require_choices, within
from lm.model.config import ModelConfig

Settings = dict[str, Any]  # a config by dotted key

MOST_SIDE_BY_SIDE = 256
LARGEST_RANK = 1024
MOST_TOKENS_PER_STEP = 2**24


@dataclass
class LossConfig:
    # The weight of a small penalty that keeps the logits from drifting. No reported loss includes it.
    z_loss: float = 1e-4
    # Train against only this many tokens of the vocabulary at a time, which is faster. Scores stay exact.
    sampled_tokens: int | None = None
    # How many tokens' logits are held in memory at once. By default, this depends on the device.
    chunk_tokens: Annotated[int | None, Kind.SPEED] = None
    # Symbols that the model reads but is not trained to write.
    ignore_symbols: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)
    # Speakers whose turns the model reads but is not trained to write.
    ignore_roles: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(0 <= self.z_loss < math.inf, "loss.z_loss", self.z_loss, "0 or more")
        require_positive("loss", self, "chunk_tokens")
        sampled = self.sampled_tokens
        require(sampled is None or sampled >= 64, "loss.sampled_tokens", sampled, "64 or more")


@dataclass
class OptimConfig:
    # The optimizer. Choose it with `optim=NAME`, which also sets a suitable learning rate.
    name: str = "muon"
    # The peak learning rate. With `auto`, lm searches for it.
    lr: float = 0.03
    # Under Muon, the embeddings, gains and biases train with AdamW, at this multiple of `optim.lr`.
    adamw_lr_ratio: Annotated[float, Kind.OF_BUILT_IN_OPTIMIZERS] = 0.6
    # Muon's momentum.
    momentum: Annotated[float, Kind.OF_BUILT_IN_OPTIMIZERS] = 0.75
    # AdamW's two betas.
    betas: Annotated[list[float], Kind.OF_BUILT_IN_OPTIMIZERS] = field(default_factory=lambda: [0.75, 0.95])
    # The weight decay of matrices and embeddings.
    weight_decay: Annotated[float, Kind.OF_BUILT_IN_OPTIMIZERS] = 0.1
    # The largest gradient norm. 0 turns clipping off.
    clip: float = 1.0
    # The number of steps over which the learning rate rises to its peak.
    warmup: int = 10
    # The schedule after the warm-up: `constant`, `linear`, `cosine`, `wsd` (constant, then linear) or a plug-in's.
    schedule: str = "wsd"
    # The share of the run over which `wsd` lowers the learning rate.
    decay_fraction: float = 0.8
    # The last learning rate, as a share of the peak.
    final_lr_ratio: float = 0.0
    # `optim.options.OPTION` sets an option of a plug-in's optimizer or schedule.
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
    # `auto` takes the first of `gpu` (CUDA), `mps` and `cpu` that is there.
    device: Annotated[str, OneOf("auto", "cpu", "gpu", "mps")] = "auto"
    # The number of devices on each node.
    devices: int = 1
    # The number of machines.
    nodes: int = 1
    # `auto` takes `bf16` where it is native, `fp16` on older GPUs, and otherwise `fp32`. The weights stay in fp32.
    precision: Annotated[str, OneOf("auto", "fp32", "bf16", "fp16")] = "auto"
    # Whether to use `torch.compile`. `auto` compiles long runs on Linux, if there is a C++ compiler.
    compile: Annotated[bool | str, Kind.SPEED] = "auto"
    # The threads of each process. By default, the processes share the cores equally.
    threads: Annotated[int | None, Kind.SPEED] = None

    def __post_init__(self) -> None:
        require_choices("hardware", self)
        require(self.compile in ("auto", True, False), "hardware.compile", self.compile, "auto, true or false")
        require_positive("hardware", self, "devices", "nodes", "threads")

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


@dataclass
class TrainConfig:
    # The budget in steps (updates of the weights). A run has one budget, so setting any of the six replaces the others.
    steps: Annotated[int | None, Kind.BUDGET, Unit("the number of steps", "step", "steps")] = 560
    # The budget in passes over the training text.
    epochs: Annotated[float | None, Kind.BUDGET, Unit("the passes over the text", "pass", "passes")] = None
    # The budget in tokens.
    tokens: Annotated[int | None, Kind.BUDGET, Unit("the number of tokens", "token", "tokens")] = None
    # The budget in FLOPs (arithmetic operations).
    flops: Annotated[float | None, Kind.BUDGET | Kind.COST, Unit("the compute", "FLOP", "FLOPs")] = None
    # The budget in minutes of training steps, without start-up and scoring.
    minutes: Annotated[float | None, Kind.BUDGET | Kind.COST, Unit("the training time", "minute", "minutes")] = None
    # The budget in tokens for each of the model's parameters.
    tokens_per_parameter: Annotated[
        float | None,
        Kind.BUDGET | Kind.COST,
        Unit("the tokens per parameter", "token per parameter", "tokens per parameter"),
    ] = None
    # The number of sequences in a step, over all devices.
    batch_size: int = 4
    # Together with the seed, it picks the order of the text.
    batch_order: Annotated[int, Kind.OF_THE_START] = 0
    # The most sequences on a device at once. Lower it to save memory.
    micro_batch_size: Annotated[int | None, Kind.SPEED] = None
    # Save memory by computing each layer again in the backward pass.
    recompute: Annotated[bool, Kind.SPEED] = False
    # The steps between rows of `metrics.jsonl`.
    log_every: Annotated[int, Kind.RECORDING] = 10
    # The steps between validations. By default, this is a quarter of the run, and at most 1,000.
    eval_every: int | None = None
    # The steps between checkpoints. lm also saves before each validation.
    save_every: Annotated[int | None, Kind.RECORDING] = None
    # The minutes between checkpoints.
    save_minutes: Annotated[float, Kind.RECORDING] = 3.0
    # The model to fine-tune: a run, a model folder, a checkpoint or `hf://OWNER/NAME`.
    init_from: Annotated[str | None, Kind.PATH | Kind.RUN | Kind.INDIRECT] = None
    # Leave the network unchanged, and learn only how far to trust predictors such as `ideas.counts`.
    frozen: bool = False
    # The rank of the LoRA adapters that train in place of the weights.
    lora: int | None = None

    def __post_init__(self) -> None:
        require_positive("train", self, *BUDGETS, "batch_size", "micro_batch_size", "lora")
        require((self.lora or 0) <= LARGEST_RANK, "train.lora", self.lora, f"at most {LARGEST_RANK:,}")
        if (self.lora or self.frozen) and not self.init_from:
            key = "train.lora" if self.lora else "train.frozen"
            raise UserError(
                f"{key} is only for fine-tuning a trained model. Name one with train.init_from, or leave it out."
            )
        require(0 <= self.batch_order < 2**32, "train.batch_order", self.batch_order, "0 or more, and below 2^32")
        require_positive("train", self, "log_every", "eval_every", "save_every", "save_minutes")
        if sum(getattr(self, name) is not None for name in BUDGETS) != 1:
            raise UserError(f"A run has one budget. Set exactly one of {', '.join(BUDGET_KEYS)}.")


@dataclass
class RunConfig:
    # The folder that holds all runs.
    root: Annotated[str, Kind.TEXT] = "runs"
    # The folder in `run.root` for this run or sweep. An experiment uses its own name.
    name: Annotated[str, Kind.TEXT] = "default"
    # A stopped run to continue.
    resume: Annotated[str | None, Kind.PATH | Kind.RUN] = None
    # A finished run to train further.
    extend: Annotated[str | None, Kind.PATH | Kind.RUN] = None
    # Check the settings and estimate the cost, but store no run.
    dry: bool = False
    # How many of a sweep's runs train at the same time, or `auto`.
    jobs: int | str = 1

    def __post_init__(self) -> None:
        is_count = self.jobs == "auto" or (isinstance(self.jobs, int) and 0 < self.jobs <= MOST_SIDE_BY_SIDE)
        require(is_count, "run.jobs", self.jobs, f"auto, or from 1 to {MOST_SIDE_BY_SIDE}")
        plain = self.name.strip(". ") and not set(self.name) & set("/\\")
        require(plain, "run.name", self.name, "a folder's name, and not a path (run.root says where it goes)")


@dataclass
class WandbConfig:
    # Whether Weights & Biases (W&B) logs `offline`, logs `online`, or is `disabled`.
    mode: Annotated[str, OneOf("offline", "online", "disabled")] = "offline"
    # The W&B project.
    project: Annotated[str, Kind.TEXT] = "lm"
    # The W&B user or team.
    entity: Annotated[str | None, Kind.TEXT] = None
    # The run's name in W&B. By default, it is the name of the run's folder.
    name: Annotated[str | None, Kind.TEXT] = None
    # The run's notes in W&B.
    notes: Annotated[str | None, Kind.TEXT] = None
    # The run's tags in W&B.
    tags: Annotated[list[str], Kind.TEXT_LIST] = field(default_factory=list)
    # Also log generated text. It can repeat your training text.
    samples: bool = False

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
    # The Python files or modules that hold your own ideas.
    plugins: Annotated[list[str], Kind.SURROUNDINGS | Kind.TEXT] = field(default_factory=list)
    # `ideas.NAME=true` turns an idea on, and `ideas.NAME.OPTION` sets one of its options.
    ideas: Annotated[dict[str, Any], Kind.SECRET] = field(default_factory=dict)
    # `callbacks.NAME` is a Lightning callback, given as a `_target_` and its arguments.
    callbacks: Annotated[dict[str, Any], Kind.SECRET] = field(default_factory=dict)
    # `loggers.NAME` is a Lightning logger, given as a `_target_` and its arguments.
    loggers: Annotated[dict[str, Any], Kind.SURROUNDINGS | Kind.SECRET] = field(default_factory=dict)
    # Fixes the initial weights, the order of the text and the dropout. It does not affect the split or the tokenizer.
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
    """Return the keys that are of any of those kinds."""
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
# A fine-tuning run takes these keys from its starting model, as well as model.* and the ideas.
INHERITED_KEYS = (
    *("loss.ignore_roles", "loss.ignore_symbols", "tokenizer.symbols", "loss.z_loss", "train.batch_size"),
    *(f"data.{name}" for name in READING_KEYS),
)


def overridden(config: Any, overrides: Settings) -> Any:
    """Return a copy of a config, or of a part of one, with these dotted keys set. A new budget replaces the old."""
    if overrides.keys() & BUDGET_KEYS:
        overrides = dict.fromkeys(BUDGET_KEYS) | overrides
    parts = config if isinstance(config, dict) else vars(config)
    changes = {key: value for key, value in overrides.items() if "." not in key}
    for name, part in parts.items():
        if inner := {key.removeprefix(f"{name}."): value for key, value in overrides.items() if within(key, name)}:
            changes[name] = overridden(part, inner)
    return config | changes if isinstance(config, dict) else replace(config, **changes)


def settings_of(config: Config | Mapping[str, Any]) -> Settings:
    """Return a config by dotted key, with `ideas.NAME` true for each idea that is on."""
    nested = asdict(config) if isinstance(config, Config) else config
    ideas = {f"ideas.{name}": True for name in nested.get("ideas") or {}}
    return DEFAULTS | ideas | flatten(nested)
