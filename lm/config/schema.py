"""Everything that describes one run, with its defaults. Importing this needs no torch."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from lm.data.config import DataConfig, TokenizerConfig
from lm.errors import UserError, require, require_choice, require_positive
from lm.ideas.declare import BUILT_IN_OPTIMIZERS
from lm.model.config import ModelConfig
from lm.runs.stored_config import flatten

OPTIMIZERS = BUILT_IN_OPTIMIZERS
MOST_SIDE_BY_SIDE = 256
MOST_TOKENS_PER_STEP = 2**24
BUDGETS = "steps", "epochs", "tokens", "flops", "minutes", "tokens_per_parameter"
BUDGET_KEYS = tuple(f"train.{name}" for name in BUDGETS)


@dataclass
class LossConfig:
    z_loss: float = 1e-4
    chunk_tokens: int | None = None  # None: what suits the device
    ignore_symbols: list[str] = field(default_factory=list)
    ignore_roles: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        require(0 <= self.z_loss < math.inf, "loss.z_loss", self.z_loss, "0 or more")
        require_positive("loss", self, "chunk_tokens")


@dataclass
class OptimConfig:
    name: str = "muon"
    lr: float = 0.03
    adamw_lr_ratio: float = 0.6
    momentum: float = 0.75
    betas: list[float] = field(default_factory=lambda: [0.75, 0.95])
    weight_decay: float = 0.1
    clip: float = 1.0  # 0 turns clipping off
    warmup: int = 10
    schedule: str = "wsd"
    decay_fraction: float = 0.8
    final_lr_ratio: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)  # those of a plug-in's optimizer

    def __post_init__(self) -> None:
        require_choice("optim.schedule", self.schedule, ("wsd", "linear", "cosine"))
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
    device: str = "auto"
    devices: int = 1  # on each node
    nodes: int = 1
    precision: str = "auto"
    compile: bool | str = "auto"
    threads: int | None = None  # for each process; None: its share of the cores

    def __post_init__(self) -> None:
        require_choice("hardware.device", self.device, ("auto", "cpu", "gpu", "mps"))
        require_choice("hardware.precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        require(self.compile in ("auto", True, False), "hardware.compile", self.compile, "auto, true or false")
        require_positive("hardware", self, "devices", "nodes", "threads")

    @property
    def ranks(self) -> int:
        return self.devices * self.nodes


@dataclass
class TrainConfig:
    steps: int | None = 560
    epochs: float | None = None
    tokens: int | None = None
    flops: float | None = None
    minutes: float | None = None
    tokens_per_parameter: float | None = None
    batch_size: int = 4
    batch_order: int = 0  # with the seed, it picks the order of the text
    micro_batch_size: int | None = None  # None: what suits the device
    recompute: bool = False
    log_every: int = 10
    eval_every: int | None = None  # None: four times a run, and at least every 1,000 steps
    save_every: int | None = None  # beside the save after each validation
    save_minutes: float = 3.0
    init_from: str | None = None

    def __post_init__(self) -> None:
        require_positive("train", self, *BUDGETS, "batch_size", "micro_batch_size")
        require(0 <= self.batch_order < 2**32, "train.batch_order", self.batch_order, "0 or more, and below 2^32")
        require_positive("train", self, "log_every", "eval_every", "save_every", "save_minutes")
        if sum(getattr(self, name) is not None for name in BUDGETS) != 1:
            raise UserError(f"A run has one budget. Set exactly one of {', '.join(BUDGET_KEYS)}.")


@dataclass
class RunConfig:
    root: str = "runs"
    name: str = "default"
    resume: str | None = None
    extend: str | None = None
    dry: bool = False
    jobs: int | str = 1  # how many of a sweep's jobs train side by side

    def __post_init__(self) -> None:
        is_count = self.jobs == "auto" or (isinstance(self.jobs, int) and 0 < self.jobs <= MOST_SIDE_BY_SIDE)
        require(is_count, "run.jobs", self.jobs, f"auto, or from 1 to {MOST_SIDE_BY_SIDE}")
        plain = self.name.strip(". ") and not set(self.name) & set("/\\")
        require(plain, "run.name", self.name, "the name of one folder; run.root says where it goes")


@dataclass
class WandbConfig:
    mode: str = "offline"
    project: str = "lm"
    entity: str | None = None
    samples: bool = False  # a sample can repeat the training text, so it is sent only on request

    def __post_init__(self) -> None:
        require_choice("wandb.mode", self.mode, ("offline", "online", "disabled"))


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    tokenizer: TokenizerConfig = field(default_factory=TokenizerConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    run: RunConfig = field(default_factory=RunConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig)
    plugins: list[str] = field(default_factory=list)  # absolute paths of files, and names of modules
    ideas: dict[str, Any] = field(default_factory=dict)  # those that are on: name -> every option's value
    callbacks: dict[str, Any] = field(default_factory=dict)  # name -> `_target_` and its arguments
    loggers: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed", self.seed, "0 or more")
        batch_size, ranks = self.train.batch_size, self.hardware.ranks
        require(batch_size % ranks == 0, "train.batch_size", batch_size, f"a multiple of the {ranks} devices")
        most = f"at most {MOST_TOKENS_PER_STEP // self.model.context:,}, which makes 2^24 tokens a step"
        require(self.tokens_per_step <= MOST_TOKENS_PER_STEP, "train.batch_size", batch_size, most)

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.model.context


def settings_of(config: Config | Mapping[str, Any]) -> dict[str, Any]:
    """By dotted key, with `ideas.NAME` true where that is on."""
    nested = asdict(config) if isinstance(config, Config) else config
    ideas = {f"ideas.{name}": True for name in nested.get("ideas") or {}}
    return flatten(asdict(Config())) | ideas | flatten(nested)
