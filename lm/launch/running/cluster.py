"""Jobs that submitit has handed over, and that go on whatever becomes of the command which submitted them."""

import getpass
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

from lm.console import say
from lm.errors import UserError

SCRATCH_PREFIX = ".launch-"
POLL_SECONDS = {"submitit_slurm": 20, "submitit_local": 0.5}  # Slurm's controller is shared


def wait_for_submitted(folder: Path, launcher: str) -> None:
    """Wait until none of the jobs that were submitted for this sweep's folder is queued or running."""
    if launcher not in POLL_SECONDS:
        return
    files = folder.glob(f"{SCRATCH_PREFIX}*/.submitit/*/*_submitted.pkl")
    going = {file.parent.name for file in files}
    announced = False
    while going and (going := _in_queue(going) if launcher == "submitit_slurm" else _running(going, folder)):
        if not announced:
            say(f"Waiting for the jobs that are still queued or running: {', '.join(sorted(going))}")
        announced = True
        time.sleep(POLL_SECONDS[launcher])


def _in_queue(ids: set[str]) -> set[str]:
    command = ["squeue", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    try:
        return ids & set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    except (OSError, subprocess.CalledProcessError) as error:
        raise UserError(
            "squeue gives no answer, so lm cannot tell whether this sweep's earlier jobs still run. Try again."
        ) from error


def _running(ids: set[str], folder: Path) -> set[str]:
    """A local job's id is its process's, which another program may have by now."""
    found = set()
    for id in filter(str.isdigit, ids):
        with suppress(psutil.Error):
            if any(str(folder.absolute()) in argument for argument in psutil.Process(int(id)).cmdline()):
                found.add(id)
    return found
