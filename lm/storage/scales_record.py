"""scales.json: the real sweep that a folder's proxy sweeps stand for, and which of them lm chose."""

from dataclasses import asdict, dataclass
from pathlib import Path

from lm.files import make_output_folder, write_json
from lm.storage.records import read_record

SCALES_VERSION = 1
SCALES_FILE = "scales.json"


@dataclass(frozen=True)
class Size:
    """The size of a sweep's baseline, and the FLOPs of the whole sweep."""

    parameters: int
    text_tokens: int  # that it trains on, each counted once
    passes: float
    steps: int
    width: int
    layers: int
    flops: float  # of all the sweep's runs


@dataclass(frozen=True)
class PlannedCopy:
    """One proxy sweep, which the manual and this file's fields call a copy."""

    folder: str  # of an ordinary sweep, inside the record's own
    scale: float
    size: Size
    unscaled: list[str]  # the arms whose own parameters have not shrunk with the rest


@dataclass(frozen=True)
class NextStep:
    """What a surer answer would take."""

    minutes: int
    parameters: int  # of the largest proxy then


@dataclass(frozen=True)
class ScalesRecord:
    command: str
    question: str  # a digest of the real runs
    minutes: float
    seeds: list[int]
    real: Size
    copies: list[PlannedCopy]  # the smallest first
    next_step: NextStep | None

    def write(self, folder: Path) -> None:
        make_output_folder(folder)
        write_json(folder / SCALES_FILE, asdict(self), SCALES_VERSION)


def holds_copies(folder: Path) -> bool:
    return (folder / SCALES_FILE).is_file()


def read_scales_record(folder: Path) -> ScalesRecord:
    hint = "Delete it and repeat the sweep's command, which reuses the finished runs."
    return read_record(folder / SCALES_FILE, SCALES_VERSION, ScalesRecord, hint)
