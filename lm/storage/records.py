"""A run's manifest, result and failure. They are read back into these types, so damage is found at the file."""

import math
import zlib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from lm.console import explain
from lm.errors import Diverged, Interrupted, UserError
from lm.files import check_version, read_json
from lm.storage.arm_id import ArmId

ANY_VERSION = 2**63
OVERFIT_SHARE = 0.01
OVERFIT_BITS = 0.005  # near a score of 0, a share alone would be noise
FILE = "file "  # among a manifest's definitions, this and a name stand for a file that the user's code reads
INTERRUPTIONS_OF_FORMAT_1 = (  # it has no field for them, and these are how their messages begin
    "The training process got SIG",
    "The text or lm's source was edited",
    "A file that your code reads",
)
Record = TypeVar("Record")


class Damaged(UserError):
    """A file that cannot be used. One from a newer lm is sound, and is not this."""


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
    start_digest: str | None = None  # of the stored weights that it started from
    left_out: float = 0.0  # the share of the validation text that was trained on, and is not scored
    unknown_past: bool = False  # whether lm did not know all that the starting model was trained on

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
class TextBlocks:
    """The validation tokens that a run is judged by, in blocks, and the loss of each."""

    bytes: list[int]
    nats: list[float]  # at the end
    best_nats: list[float]  # of the weights in model/

    def __post_init__(self) -> None:
        if not len(self.bytes) == len(self.nats) == len(self.best_nats):
            raise TypeError("the lists of 'val_blocks' differ in length")

    def shares_of_score(self, metric: str) -> list[float]:
        """They add up to the final or the best bits per byte."""
        per_nat = 1 / (math.log(2) * max(1, sum(self.bytes)))
        return [nats * per_nat for nats in (self.best_nats if metric == "best" else self.nats)]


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
    counts_bpb: float | None = None  # what counting alone scores on the same text
    counts_bpb_trained: float | None = None
    counts_share: float | None = None  # of the training text, that was counted
    val_blocks: TextBlocks | None = None
    passes: float | None = None  # over the training text

    def __post_init__(self) -> None:
        object.__setattr__(self, "flops", self.flops or self.tokens * self.flops_per_token)

    @property
    def tokens_per_parameter(self) -> float:
        return self.tokens / max(1, self.parameters)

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

    @property
    def yardstick(self) -> float | None:
        """The counts' score on the tokens that `scores` is on."""
        return self.counts_bpb_trained if self.masked else self.counts_bpb

    def against_counts(self, subject: str, score: float) -> str | None:
        if self.yardstick is None:
            return None
        part = "" if self.counts_share == 1 else f"the last {self.counts_share:.0%} of "
        how = f"{abs(score / self.yardstick - 1):.1%} {'better' if score < self.yardstick else 'worse'}"
        return f"Counting the phrases of {part}the training text scores {self.yardstick:.4f}, so {subject} is {how}."


@dataclass(frozen=True)
class Failure:
    """Why a run ended without a result. Divergence is final; anything else is tried again."""

    diverged: bool
    step: int | None
    message: str
    interrupted: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        step = error.step if isinstance(error, Diverged) else None
        return cls(step is not None, step, explain(error), isinstance(error, Interrupted))

    @property
    def crashed(self) -> bool:
        """Like divergence, a crash counts against the run's arm."""
        return not self.diverged and not self.interrupted


def read_record(path: Path, version: int, kind: type[Record], cure: str) -> Record:
    try:
        content = read_json(path, ANY_VERSION)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing. {cure}") from None
    except UserError as error:
        raise Damaged(f"{path} is damaged ({error.__cause__ or 'it has no format_version'}). {cure}") from error
    check_version(path, content, version)
    if kind is Failure and content["format_version"] == 1:
        content["interrupted"] = str(content.get("message")).startswith(INTERRUPTIONS_OF_FORMAT_1)
    try:
        return _as(kind, content, "")
    except TypeError as error:
        raise Damaged(f"{path} is damaged: {error}. {cure}") from error


def _as(kind: Any, value: Any, name: str) -> Any:
    if isinstance(kind, UnionType):  # always X | None
        return None if value is None else _as(get_args(kind)[0], value, name)
    if kind is ArmId:
        return ArmId(_as(dict[str, Any], value, name))
    outer = dict if is_dataclass(kind) else int | float if kind in (int, float) else get_origin(kind) or kind
    if kind is not Any and not isinstance(value, outer):
        raise TypeError(f"'{name}' is {'null' if value is None else 'of the wrong type'}")
    if is_dataclass(kind):
        return _filled(kind, value)
    if outer is list:
        return [_as(get_args(kind)[0], item, name) for item in value]
    if outer is dict:
        return {key: _as(get_args(kind)[1], item, key) for key, item in value.items()}
    return value


def _filled(kind: Any, content: Mapping[str, Any]) -> Any:
    """A field that an older file lacks gets its default."""
    given = {}
    for part in fields(kind):
        if part.name in content:
            given[part.name] = _as(part.type, content[part.name], part.name)
        elif part.default is MISSING and part.default_factory is MISSING:
            raise TypeError(f"it lacks '{part.name}'")
    return kind(**given)
