"""sweep.json: what the latest sweep in a folder set out to run, so that a report can tell what is missing."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lm.errors import UserError
from lm.files import make_output_folder, read_json, write_json

FORMAT_VERSION = 1
ARM = "arm"  # the axis that named arms form


@dataclass(frozen=True)
class PlannedJob:
    levels: dict[str, Any]  # its level on every axis but the seed
    seed: int
    folder: str | None  # relative to the sweep's folder; None where the job was skipped
    skipped: str | None  # why


@dataclass(frozen=True)
class SweepRecord:
    command: str
    axes: dict[str, list[Any]]  # a key, a group or ARM -> its levels, the baseline first; never the seed
    tuned: list[str]
    jobs: list[PlannedJob]

    def write(self, folder: Path) -> None:
        make_output_folder(folder)
        write_json(folder / "sweep.json", asdict(self), FORMAT_VERSION)


def read_sweep_record(folder: Path) -> SweepRecord | None:
    path = folder / "sweep.json"
    if not path.is_file():
        return None
    content = read_json(path, FORMAT_VERSION)
    try:
        jobs = [PlannedJob(**job) for job in content["jobs"]]
        return SweepRecord(content["command"], content["axes"], content["tuned"], jobs)
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it, or repeat the sweep.") from error
