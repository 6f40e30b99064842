"""An arm's name, and a run's manifest, result and failure. They are read back into these types, which finds damage."""

import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from lm.console import explain
from lm.errors import Damaged, Diverged, Interrupted
from lm.files import read_json
from lm.keys import as_typed, hashable, is_option_of, owner

ARM = "arm"  # the axis that named arms form


class ArmId(dict[str, Any]):
    """An arm's level on each axis but the seed, in any order. It is never changed, so it can be a key."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic import AfterValidator

        return handler(Annotated[dict[str, Any], AfterValidator(cls)])

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self._items)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArmId):
            return isinstance(other, dict) and self == ArmId(other)
        return self._items == other._items

    def __ne__(self, other: object) -> bool:
        return not self == other

    @cached_property
    def _items(self) -> frozenset[tuple[str, Any]]:
        return frozenset((axis, hashable(level)) for axis, level in self.items())

    def at(self, levels: Mapping[str, Any]) -> "ArmId":
        return ArmId({**self, **levels})

    def without(self, *axes: str | None) -> "ArmId":
        return ArmId({axis: level for axis, level in self.items() if axis not in axes})

    @property
    def label(self) -> str:
        """A short name, such as "wide lr=0.01". A key loses its section where that leaves no doubt."""
        last_names = [axis.rpartition(".")[2] for axis in self]
        parts = []
        for (axis, level), last in zip(self.items(), last_names, strict=True):
            if is_option_of(axis, "ideas", "callbacks") and self.get(owner(axis)) is False:
                continue
            name = last if last_names.count(last) == 1 else axis
            parts.append(as_typed(level) if axis == ARM else f"{name}={as_typed(level)}")
        return " ".join(parts)


def distinct(levels: Iterable[Any]) -> list[Any]:
    """List the levels once each, in the order in which they first come. A level may be a list."""
    return list({hashable(level): level for level in levels}.values())


def axes_of(arms: list[ArmId]) -> dict[str, list[Any]]:
    """List the levels of each axis, starting with the baseline's."""
    return {axis: distinct(arm[axis] for arm in arms) for axis in arms[0]}


OVERFIT_SHARE = 0.01
OVERFIT_BITS = 0.005  # near a score of 0, a share alone would be noise
FILE = "file "  # In a manifest's definitions, this prefix marks a data file that the user's code reads.
INTERRUPTIONS_OF_FORMAT_1 = (  # it has no field for them, and these are how their messages begin
    "The training process got SIG",
    "The text or lm's source was edited",
    "A file that your code reads",
)
Record = TypeVar("Record")


# An "arm" is as the user wrote it. A "rung" is the baseline at a multiple of its budget. A "trial" tries a setting
# for a search. A "proxy" is scaled down. A "confirmation" repeats a comparison on fresh seeds and unused text.
Role = Literal["arm", "rung", "trial", "proxy", "confirmation"]


@dataclass(frozen=True)
class Variant:
    """Why a run was made, and how it differs from the run that it was derived from."""

    role: Role = "arm"
    overrides: dict[str, Any] = field(default_factory=dict)  # by dotted key
    budget_multiple: float | None = None  # of a rung


@dataclass(frozen=True)
class Manifest:
    """The provenance of a run: its command, code, data and hardware."""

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
    start_revision: str | None = None  # of those weights on the Hugging Face hub, if they were imported from there
    left_out: float = 0.0  # the share of the validation text that was trained on, and is not scored
    unknown_past: bool = False  # whether lm did not know all that the starting model was trained on
    variant: Variant | None = None  # how lm derived it; None for a run as the user wrote it, and before lm 0.4

    @property
    def wandb_id(self) -> str:
        """This stays the same after a resume, and changes if the run is trained again."""
        return f"{self.id}-{zlib.crc32(self.created.encode()):08x}"


class Scores(NamedTuple):
    """The validation scores of a run."""

    final: float  # in bits per byte
    best: float
    loss: float

    @property
    def overfits(self) -> bool:
        return self.final - self.best > max(OVERFIT_SHARE * self.best, OVERFIT_BITS)


@dataclass(frozen=True)
class TextPart:
    """The validation tokens that the same masks would leave out, and their loss."""

    masks: list[list[str]]  # those that would leave it out, as `masking` names them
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
            raise ValueError("its lists differ in length")

    def shares_of_score(self, metric: str) -> list[float]:
        """Give each block's part of the final or the best bits per byte."""
        per_nat = 1 / (math.log(2) * max(1, sum(self.bytes)))
        return [nats * per_nat for nats in (self.best_nats if metric == "best" else self.nats)]


@dataclass(frozen=True)
class Measurement:
    """One run's value of a score. The blocks of its text or examples show how much it would vary with others."""

    value: float
    sizes: list[int] = field(default_factory=list)  # of each block
    shares: list[float] = field(default_factory=list)  # what each block adds to the value
    better: str | None = None  # "lower" or "higher", where the measure says
    version: str | None = None  # of the measure and its files; None for a number from training
    files: list[str] = field(default_factory=list)  # that this code read
    plugin: str | None = None  # that it came from
    lm_version: str | None = None  # of lm's own generation and scoring
    speakers: list[str] = field(default_factory=list)  # whose replies were its examples


@dataclass(frozen=True)
class Measures:
    """What measures.json holds."""

    measures: dict[str, Measurement]


@dataclass(frozen=True)
class Result:
    """What a finished run measured."""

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
    counts_bpb: float | None = None  # the n-gram baseline's score on the same text
    counts_bpb_trained: float | None = None
    counts_share: float | None = None  # the share of the training text that it was fitted to
    val_blocks: TextBlocks | None = None
    passes: float | None = None  # over the training text
    non_embedding_parameters: int | None = None
    # Where the validation text has several sources: each one's last score, on the tokens that `scores` is on.
    val_bpb_by_source: dict[str, float] = field(default_factory=dict)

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
    def ngram_baseline(self) -> float | None:
        """The score of the n-gram baseline, on the tokens that `scores` is on."""
        return self.counts_bpb_trained if self.masked else self.counts_bpb

    def against_counts(self, subject: str, score: float) -> str | None:
        if (counts := self.ngram_baseline) is None:
            return None
        part = "" if self.counts_share == 1 else f"the last {self.counts_share:.0%} of "
        how = f"{abs(score / counts - 1):.1%} {'better' if score < counts else 'worse'}"
        return f"An n-gram baseline, fitted to {part}the training text, scores {counts:.4f}, so {subject} is {how}."


@dataclass(frozen=True)
class Failure:
    """Why a run ended without a result. A run that diverged is final, and any other is tried again."""

    diverged: bool
    step: int | None
    message: str
    interrupted: bool = False

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        step = error.step if isinstance(error, Diverged) else None
        return cls(step is not None, step, explain(error), isinstance(error, Interrupted))

    def __str__(self) -> str:
        when = "" if self.step is None else f" at step {self.step}"
        return f"{'diverged' if self.diverged else 'failed'}{when}: {' '.join(self.message.split())}"

    @property
    def crashed(self) -> bool:
        """Like divergence, a crash counts against the run's arm."""
        return not self.diverged and not self.interrupted


def read_record(path: Path, version: int, kind: type[Record], hint: str) -> Record:
    """Read what `write_json` wrote of a dataclass. A field that an older file lacks gets its default."""
    content = read_json(path, version, hint)
    if kind is Failure and content["format_version"] == 1:
        content["interrupted"] = str(content.get("message")).startswith(INTERRUPTIONS_OF_FORMAT_1)
    return validated(kind, content, path, hint)


@functools.cache
def adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter  # A command that reads no record starts without it.

    return TypeAdapter(kind)


def validated(kind: Any, content: object, path: Path, hint: str) -> Any:
    """Give the content of a file its type. The error names the field but not its value, which may be a secret."""
    from pydantic import ValidationError

    try:
        return adapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        problem = f"it lacks '{name}'"
    elif first["input"] is None:
        problem = f"'{name}' is null"
    else:
        problem = f"'{name}' is not valid ({first['msg']})"
    raise Damaged(f"{path} is damaged: {problem}. {hint}")
