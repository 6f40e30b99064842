"""Two whole training commands, each with an empty root and cold caches. One is paused while the other runs.

python -m benchmarks.commands --turns 10 2 model=micro_ple model=swift
"""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

CHECKOUT = Path(__file__).parents[1]


class Command:
    def __init__(self, settings: str, folder: Path) -> None:
        folder.mkdir()
        caches = {name: str(folder / name) for name in ("LM_CACHE", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")}
        words = [sys.executable, "-P", "-m", "lm.train", *shlex.split(settings), f"run.root={folder}/runs"]
        self.settings = settings
        self.seconds = 0.0
        self.log = folder / "log"
        with self.log.open("w") as log:
            environment = os.environ | caches | {"PYTHONPATH": str(CHECKOUT)}
            self.process = psutil.Popen(words, env=environment, stdout=log, stderr=log)
        self.tell_all(psutil.Process.suspend)

    def tell_all(self, order: Callable[[psutil.Process], None]) -> None:
        with suppress(psutil.NoSuchProcess):
            order(self.process)
            for child in self.process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    order(child)

    def run_for(self, seconds: float) -> None:
        start = time.perf_counter()
        self.tell_all(psutil.Process.resume)
        with suppress(psutil.TimeoutExpired):
            self.process.wait(seconds)
        self.tell_all(psutil.Process.suspend)
        self.seconds += time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("before", help="the settings of the first command")
    parser.add_argument("after", help="those of the second")
    parser.add_argument("--turns", type=float, nargs=2, default=[5, 5], help="seconds, best such that both end at once")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        before = Command(args.before, Path(scratch, "before"))
        after = Command(args.after, Path(scratch, "after"))
        try:
            while before.process.returncode is None or after.process.returncode is None:
                for command, seconds in zip((before, after), args.turns, strict=True):
                    if command.process.returncode is None:
                        command.run_for(seconds)
                    if command.process.returncode:
                        sys.exit(f"`{command.settings}` failed.")
        finally:
            for command in before, after:
                command.tell_all(psutil.Process.kill)
                print(f"{command.log.read_text()}\n`{command.settings}`: {command.seconds:.0f} s\n")
    print(f"The second is {before.seconds / after.seconds:.2f} times as fast.")


if __name__ == "__main__":
    main()
