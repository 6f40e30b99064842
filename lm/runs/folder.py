"""The run folder: where its files are, and reading them back. Needs no torch."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import filelock
import yaml

from lm.console import explain
from lm.errors import Diverged, UserError
from lm.files import make_output_folder, read_json, write_json, write_text

FORMAT_VERSIONS = {"manifest.json": 2, "result.json": 1, "failure.json": 1}
OVERFIT_MARGIN = 1.01
GROUPS = "model", "model/arch", "data", "optim", "hardware"

Status = Literal["finished", "diverged", "failed", "unfinished"]


@dataclass(frozen=True)
class Manifest:
    """Where a run came from."""

    id: str  # the hash that ends the folder's name
    created: str  # ISO 8601, UTC
    command: str
    choices: dict[str, str]  # the Hydra group options, such as {"model": "tiny", "optim": "muon"}
    arm: str | None  # the named arm that it was first run as
    code_hash: str
    git_commit: str | None
    packages: dict[str, str]
    hardware: dict[str, Any]  # device, name, devices, threads, compiled
    precision: str
    data_fingerprint: str  # of the training and validation tokens
    val_fingerprint: str  # of the validation text: runs compare only where this agrees
    tokenizer_fingerprint: str
    resumed_with: list[dict[str, Any]]  # step, code_hash, hardware and precision, where a resume changed one of them
    # A field that is added later needs a default, which older runs then get.
    steps: int | None = None  # what the budget came to
    definitions: dict[str, str] = field(default_factory=dict)  # such as "ideas.NAME": the fingerprint of its code
    rung: float | None = None  # the multiple of the baseline's budget, if it was first run for a ladder
    automatic: list[str] = field(default_factory=list)  # the keys whose values lm chose, such as optim.lr

    @property
    def wandb_id(self) -> str:
        """The same after a resume, and another for the same run under another name or made again."""
        return f"{self.id}-{zlib.crc32(self.created.encode()):08x}"


@dataclass(frozen=True)
class Result:
    steps: int
    tokens: int
    parameters: int
    flops_per_token: int  # in training
    val_loss: float
    val_bpb: float
    best_val_bpb: float
    val_bytes: int
    train_seconds: float  # in training steps
    val_seconds: float
    tokens_per_second: float
    decode_tokens_per_second: float  # on the CPU, at batch 1
    peak_memory_bytes: int
    flops: int = 0  # of the whole run
    stopped_early: bool = False  # by a callback

    def __post_init__(self) -> None:
        object.__setattr__(self, "flops", self.flops or self.tokens * self.flops_per_token)

    @property
    def overfits(self) -> bool:
        return self.val_bpb > OVERFIT_MARGIN * self.best_val_bpb


@dataclass(frozen=True)
class Failure:
    """Why a run ended without a result. Divergence is final; anything else is tried again."""

    diverged: bool
    step: int | None
    message: str


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def log(self) -> Path:
        return self.path / "train.log"

    @property
    def plugins(self) -> Path:
        """Copies of the user's code that the run used."""
        return self.path / "plugins"

    def checkpoint(self, name: Literal["last", "best"]) -> Path:
        return self.path / "checkpoints" / f"{name}.ckpt"

    def exists(self) -> bool:
        return (self.path / "manifest.json").is_file() and (self.path / "config.yaml").is_file()

    def status(self) -> Status:
        if (self.path / "result.json").is_file():
            return "finished"
        if failure := self.failure():
            return "diverged" if failure.diverged else "failed"
        return "unfinished"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The system frees the lock when its holder dies."""
        make_output_folder(self.path)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(timeout=0)
        except filelock.Timeout:
            raise UserError(
                f"Another process is training {self.path}. Wait for it, stop it, or choose another run.name."
            ) from None
        with held:
            yield

    def config(self) -> dict[str, Any]:
        return read_config(self.path / "config.yaml")

    def write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self.path / "config.yaml", yaml.safe_dump(dict(config), sort_keys=False, allow_unicode=True))

    def manifest(self) -> Manifest:
        return self._read("manifest.json", Manifest)

    def result(self) -> Result:
        return self._read("result.json", Result)

    def failure(self) -> Failure | None:
        return self._read("failure.json", Failure) if (self.path / "failure.json").is_file() else None

    def write(self, record: Manifest | Result | Failure) -> None:
        name = f"{type(record).__name__.lower()}.json"
        write_json(self.path / name, asdict(record), FORMAT_VERSIONS[name])

    def note_failure(self, error: Exception) -> None:
        step = error.step if isinstance(error, Diverged) else None
        with suppress(OSError):  # the failure may be a full disk
            self.write(Failure(step is not None, step, explain(error)))

    def clear_failure(self) -> None:
        (self.path / "failure.json").unlink(missing_ok=True)

    def metrics(self) -> list[dict[str, float]]:
        """The logged rows, without a last line that a crash cut short."""
        path = self.path / "metrics.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.is_file() else []
        except ValueError as error:
            raise UserError(f"{path} is damaged ({error}). Remove the broken line.") from error

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run will log again."""
        self.write_metrics([row for row in self.metrics() if row["step"] <= step])

    def write_metrics(self, rows: list[dict[str, float]]) -> None:
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def _read(self, name: str, record: type) -> Any:
        content = read_json(self.path / name, FORMAT_VERSIONS[name])
        for part in fields(record):
            if part.name not in content and part.default is MISSING and part.default_factory is MISSING:
                raise UserError(f"{self.path / name} is damaged: it lacks '{part.name}'. Restore it, or train again.")
        return record(**{part.name: content[part.name] for part in fields(record) if part.name in content})


def read_config(path: Path) -> dict[str, Any]:
    """A stored config is plain data: nothing in it is interpolated."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Correct it: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} holds no config. Give the config.yaml of a run.")
    return config


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"model": {"ple": True}} as {"model.ple": True}."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
