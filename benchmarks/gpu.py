"""`make bench-gpu`: a first look at a card. Each part is stopped when its seconds are up, so the whole has a limit."""

import argparse
import shlex
import sys
import time
from contextlib import suppress
from tempfile import TemporaryDirectory

import psutil

TRAIN = "lm.train hardware={device} run.root={root} wandb.mode=disabled"
PLAN = {
    f"{TRAIN} model=auto train.minutes=0.3": 75,
    f"{TRAIN} -m model=tiny model.ple=false,true seed=0,1,2 train.steps=60 train.eval_every=60": 55,
    "benchmarks --device {device} --rounds 5 --only brief": 110,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu")
    device = parser.parse_args().device
    print(f"{len(PLAN)} parts, in at most {sum(PLAN.values())} seconds.", flush=True)
    with TemporaryDirectory() as root:
        outcomes = [
            run(words.format(device=device, root=shlex.quote(root)), seconds) for words, seconds in PLAN.items()
        ]
    for words, (outcome, _) in zip(PLAN, outcomes, strict=True):
        print(f"{outcome}: {words.removeprefix(TRAIN).strip().format(device=device)}")
    sys.exit(not all(passed for _, passed in outcomes))


def run(words: str, seconds: float) -> tuple[str, bool]:
    began = time.monotonic()
    process = psutil.Popen([sys.executable, "-m", *shlex.split(words)])
    try:
        passed = process.wait(seconds) == 0
    except psutil.TimeoutExpired:
        for each in *process.children(recursive=True), process:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        return f"Stopped after its {seconds} s", False
    return f"{'Took' if passed else 'Failed after'} {time.monotonic() - began:.0f} s", passed


if __name__ == "__main__":
    main()
