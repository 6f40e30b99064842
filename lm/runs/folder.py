"""The run folder: where its files are, and reading them back. Needs no torch."""

import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import filelock
import yaml
from safetensors import SafetensorError, safe_open

from lm.console import explain
from lm.data.speakers import usual_name
from lm.errors import Diverged, UserError
from lm.files import make_output_folder, write_json, write_text
from lm.runs.records import Damaged, Record, read_record
from lm.runs.stored_config import as_stored, following_its_run

FORMAT_VERSIONS = {"manifest.json": 3, "result.json": 2, "failure.json": 1}
OVERFIT_SHARE = 0.01
OVERFIT_BITS = 0.005  # near a score of 0, a share alone would be noise
GROUPS = "model", "model/arch", "data", "optim", "hardware"
SAFE_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # in Python, parsing is most of a large report's time
FILE = "file "  # among a manifest's definitions, this and a name stand for a file that the user's code reads
TRIALS_FOLDER = ".trials"  # reports pass over hidden folders
START_OVER = "Restore it from a copy, or delete the run's folder to train it again."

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
    # step, key and the value before, where a resume changed a setting that config.yaml now shows.
    changed_settings: list[dict[str, Any]] = field(default_factory=list)
    overlap: float | None = None  # the share of the validation text that also occurs in the training text
    folder: str | None = None  # where it was made, which shows where its files went if it has moved

    @property
    def wandb_id(self) -> str:
        """The same after a resume, and another for the same run under another name or made again."""
        return f"{self.id}-{zlib.crc32(self.created.encode()):08x}"


class Scores(NamedTuple):
    final: float  # in bits per byte
    best: float
    loss: float

    @property
    def overfits(self) -> bool:
        return self.final - self.best > max(OVERFIT_SHARE * self.best, OVERFIT_BITS)


@dataclass(frozen=True)
class TextPart:
    """The validation tokens that the same masks would leave out, and their loss."""

    masks: list[list[str]]  # each of these would, as `masking` names it
    tokens: int
    bytes: int
    nats: float  # at the end
    best_nats: float  # of the weights in model/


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
    # On the tokens that loss.ignore_* leaves in; None where nothing is masked.
    val_loss_trained: float | None = None
    val_bpb_trained: float | None = None
    best_val_bpb_trained: float | None = None
    val_bytes_trained: int | None = None
    best_step: int | None = None  # that of the weights in model/; None where an earlier lm kept the last ones there
    val_parts: list[TextPart] = field(default_factory=list)  # without the turns that are marked as bad

    def __post_init__(self) -> None:
        object.__setattr__(self, "flops", self.flops or self.tokens * self.flops_per_token)

    @property
    def masked(self) -> bool:
        return None not in (self.val_loss_trained, self.val_bpb_trained, self.best_val_bpb_trained)

    def scores(self, trained: bool = True) -> Scores:
        """On the trained tokens, unless there are no such scores or they are not wanted."""
        suffix = "_trained" if trained and self.masked else ""
        return Scores(*(getattr(self, name + suffix) for name in ("val_bpb", "best_val_bpb", "val_loss")))

    def scores_without(self, masks: frozenset[tuple[str, str]]) -> Scores | None:
        """On the tokens that those masks leave in, whatever this run masked. None if it has no such record or text."""
        kept = [part for part in self.val_parts if masks.isdisjoint(map(tuple, part.masks))]
        known = {tuple(mask) for part in self.val_parts for mask in part.masks}
        if any(mask[0] == "symbol" for mask in masks - known):  # its tokenizer cuts that one up
            return None
        if not (size := sum(part.bytes for part in kept)):
            return None
        nats = sum(part.nats for part in kept)
        best_nats = sum(part.best_nats for part in kept)
        return Scores(nats / math.log(2) / size, best_nats / math.log(2) / size, nats / sum(p.tokens for p in kept))

    @property
    def overfits(self) -> bool:
        return self.scores().overfits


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

    def has_result(self) -> bool:
        with suppress(Damaged):
            return (self.path / "result.json").is_file() and bool(self.result())
        return False

    def has_model(self) -> bool:
        """Whole, as far as that shows without loading it."""
        with suppress(OSError, ValueError, SafetensorError), safe_open(self.model / "model.safetensors", "numpy"):
            json.loads((self.model / "config.json").read_bytes())
            return any(file.stat().st_size for file in self.model.glob("*tokenizer*"))
        return False

    def status(self) -> Status:
        """A run is unfinished while its last checkpoint can make good a damaged result or a lost model."""
        can_mend = self.checkpoint("last").is_file()
        if self.has_result():
            return "unfinished" if can_mend and not self.has_model() else "finished"
        if (self.path / "result.json").is_file() and not can_mend:
            self.result()  # names the damage: to train from the start would overwrite the model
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
        """With every key, and with paths that follow a moved project."""
        path = self.path / "config.yaml"
        try:
            config = yaml.load(path.read_bytes(), SAFE_LOADER)
        except FileNotFoundError:
            raise Damaged(f"{path} is missing. {START_OVER}") from None
        except yaml.YAMLError as error:
            raise Damaged(f"{path} is damaged ({' '.join(str(error).split())}). {START_OVER}") from error
        # The seed is written last. A file that is cut short is still YAML, and its lost keys would pass for defaults.
        if not isinstance(config, dict) or not isinstance(config.get("seed"), int):
            raise Damaged(f"{path} is damaged: it has no seed. {START_OVER}")
        return following_its_run(as_stored(config), self._first_place, self.path)

    def _first_place(self) -> str | None:
        with suppress(Damaged):
            return self.manifest().folder
        return None

    def write_config(self, config: Mapping[str, Any]) -> None:
        seed_last = dict(sorted(config.items(), key=lambda item: item[0] == "seed"))
        write_text(self.path / "config.yaml", yaml.safe_dump(seed_last, sort_keys=False, allow_unicode=True))

    def manifest(self) -> Manifest:
        return self._read("manifest.json", Manifest, START_OVER)

    def result(self) -> Result:
        cure = f"Make it again with run.resume={self.path}" if self.checkpoint("last").is_file() else START_OVER
        return self._read("result.json", Result, cure)

    def failure(self) -> Failure | None:
        """None also where the file is damaged: another try finds the failure again."""
        with suppress(Damaged):
            return self._failure() if (self.path / "failure.json").is_file() else None
        return None

    def outcome(self) -> Result | Failure | None:
        """How the run ended. Unlike `status`, this passes over no damage."""
        if (self.path / "result.json").is_file():
            return self.result()
        return self._failure() if (self.path / "failure.json").is_file() else None

    def _failure(self) -> Failure:
        return self._read("failure.json", Failure, "Repeat the run's command, which tries it again.")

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
        rows = []
        for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.is_file() else [], start=1):
            try:
                rows += [_row(line)] if line.strip() else []
            except ValueError as error:
                raise Damaged(f"{path} is damaged ({error}). Remove its line {number}.") from error
        return rows

    def append_metrics(self, row: Mapping[str, float]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def rewind_metrics(self, step: int) -> None:
        """Drop the rows that a run which goes on from `step` will log again."""
        self.write_metrics([row for row in self.metrics() if row["step"] <= step] if step else [])

    def write_metrics(self, rows: list[dict[str, float]]) -> None:
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(row) + "\n" for row in rows))

    def _read(self, name: str, kind: type[Record], cure: str) -> Record:
        return read_record(self.path / name, FORMAT_VERSIONS[name], kind, cure)


def folder_name(label: str, seed: int, run_id: str) -> str:
    words = re.sub(r"[^\w.+-]+", "-", label.replace("=", "_"))
    short = words.encode()[:100].decode(errors="ignore")
    return f"{short.strip('-')}-seed{seed}-{run_id}".lstrip("-.")


def folders_by_id(parent: Path) -> dict[str, Path]:
    return {path.name.rpartition("-")[2]: path for path in sorted(parent.glob("*-*"), reverse=True)}


def _row(line: bytes) -> dict[str, float]:
    row = json.loads(line)
    if not isinstance(row, dict) or not isinstance(row.get("step"), int | float):
        raise ValueError("it has no step")
    if not all(isinstance(value, int | float | None) for value in row.values()):
        raise ValueError("it holds something other than numbers")
    return {name: value for name, value in row.items() if value is not None}


def read_config(path: Path) -> dict[str, Any]:
    """A stored config is plain data: nothing in it is interpolated."""
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML. Correct it: {error}") from error
    if not isinstance(config, dict):
        raise UserError(f"{path} holds no config. Give the config.yaml of a run.")
    return config


def masking(settings: Mapping[str, Any]) -> frozenset[tuple[str, str]]:
    """What a run leaves out of its loss. Scores on the trained tokens compare only where this agrees."""
    roles, symbols = (settings[f"loss.ignore_{kind}"] or () for kind in ("roles", "symbols"))
    return frozenset([*(("role", usual_name(role)) for role in roles), *(("symbol", symbol) for symbol in symbols)])
