"""Time and peak memory of preparing generated text: python benchmarks/prepare.py --megabytes 10 100 1000"""

import argparse
import json
import os
import resource
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import prepare

WORDS = 50_000
WORDS_PER_PARAGRAPH = 40


def paragraphs() -> Iterator[str]:
    """Endless made-up words, with the Zipf frequencies of real ones."""
    random = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfwypé")
    words = np.array(["".join(random.choice(letters, random.integers(2, 9))) for _ in range(WORDS)], object)
    weights = 1 / np.arange(1, WORDS + 1)
    while True:
        for row in random.choice(words, (5000, WORDS_PER_PARAGRAPH), p=weights / weights.sum()):
            yield " ".join(row) + "."


def write_corpus(path: Path, size: float) -> None:
    with path.open("wb") as file:
        for text in paragraphs():
            line = json.dumps({"text": text}, ensure_ascii=False) if path.suffix == ".jsonl" else text
            if (size := size - file.write(f"{line}\n".encode())) <= 0:
                return


def measure(path: Path) -> str:
    os.environ["LM_CACHE"] = str(path.parent / "cache")
    seconds = []
    for _ in ("first", "cached"):
        start = time.perf_counter()
        corpus = prepare(DataConfig(path=str(path)), TokenizerConfig())
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{len(corpus.train):,} | {seconds[0]:.1f} | {seconds[1]:.2f} | {peak / 1e6:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[10, 100])
    parser.add_argument("--formats", choices=["jsonl", "txt"], nargs="+", default=["jsonl", "txt"])
    arguments = parser.parse_args()
    rows = ["| Format | MB | Tokens | Seconds | Seconds when cached | Peak MB |", "|---|---|---|---|---|---|"]
    for suffix in arguments.formats:
        for megabytes in arguments.megabytes:
            # A new process each time, since peak memory never goes down.
            with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
                path = Path(folder) / f"corpus.{suffix}"
                write_corpus(path, megabytes * 1e6)
                rows.append(f"| {suffix} | {megabytes:g} | {process.submit(measure, path).result()} |")
    print("\n".join(rows))


if __name__ == "__main__":
    main()
