"""Time and peak memory of preparing generated text in each shape: python benchmarks/prepare.py --megabytes 20 200"""

import argparse
import bz2
import json
import lzma
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from backports import zstd

from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import prepare
from lm.training.process import peak_resident_bytes

WORDS = 50_000
WORDS_PER_PARAGRAPH = 40

Text = Callable[[], str]


def paragraphs() -> Iterator[str]:
    """Endless made-up words, with the Zipf frequencies of real ones."""
    random = np.random.default_rng(0)
    letters = list("etaoinshrdlucmfwypé")
    words = np.array(["".join(random.choice(letters, random.integers(2, 9))) for _ in range(WORDS)], object)
    weights = 1 / np.arange(1, WORDS + 1)
    while True:
        for row in random.choice(words, (5000, WORDS_PER_PARAGRAPH), p=weights / weights.sum()):
            yield " ".join(row) + "."


def said(**turns: object) -> list[dict[str, Any]]:
    return [{"role": role, "content": content} for role, content in turns.items()]


def with_tool(text: Text) -> dict[str, Any]:
    call = {"function": {"name": "look_up", "arguments": json.dumps({"query": text(), "limit": 3})}}
    calling = {"role": "assistant", "reasoning_content": text(), "tool_calls": [call]}
    messages = [*said(user=text()), calling, *said(tool=text(), assistant=text())]
    return {"tools": [{"name": "look_up", "description": text()}], "messages": messages}


def marked(text: Text) -> dict[str, Any]:
    bad = {"role": "assistant", "content": text(), "weight": 0}
    return {"messages": [*said(user=text()), bad, *said(assistant=text())], "label": len(text()) % 4 > 0}


def mixed_names(text: Text) -> dict[str, Any]:
    asks, answers = ("user", "assistant") if len(question := text()) % 2 else ("human", "gpt")
    return {"system": text(), "conversations": [{"from": asks, "value": question}, {"from": answers, "value": text()}]}


def plain(text: Text) -> dict[str, Any]:
    return {"text": text()}


def parts(text: Text) -> dict[str, Any]:
    return {"messages": said(user=[{"type": "text", "value": text()}], assistant=[{"type": "text", "value": text()}])}


# By name: the file's suffix, and what makes a record.
SHAPES: dict[str, tuple[str, Callable[[Text], dict[str, Any]]]] = {
    "txt": ("txt", plain),
    "jsonl": ("jsonl", plain),
    **{kind: (f"jsonl.{kind}", plain) for kind in ("zst", "bz2", "xz")},
    "columns": ("json", plain),
    "chat": ("jsonl", lambda text: {"messages": said(user=text(), assistant=text())}),
    "cells": ("csv", lambda text: {"messages": json.dumps(said(user=text(), assistant=text()), indent=1)}),
    "instruction": ("jsonl", lambda text: {"instruction": text(), "input": text(), "output": text()}),
    "completion": ("jsonl", lambda text: {"prompt": text(), "completion": text()}),
    "preference": ("jsonl", lambda text: {"prompt": text(), "chosen": text(), "rejected": text()}),
    "marked": ("jsonl", marked),
    "speakers": ("jsonl", mixed_names),
    "tools": ("jsonl", with_tool),
    "parts": ("jsonl", parts),
    "template": ("jsonl", lambda text: {"title": text(), "body": text(), "unused": text()}),
}
OPENERS: dict[str, Callable[..., Any]] = {".zst": zstd.open, ".bz2": bz2.open, ".xz": partial(lzma.open, preset=0)}


def lines(shape: str) -> Iterator[str]:
    suffix, make = SHAPES[shape]
    text = paragraphs().__next__
    yield {"csv": "id,messages\n", "json": '{"text": {"0": ""'}.get(suffix, "")
    for number in count(1):
        record = make(text)
        if suffix == "csv":
            yield f'{number},"' + record["messages"].replace('"', '""') + '"\n'
        elif suffix == "json":
            yield f', "{number}": {json.dumps(record["text"], ensure_ascii=False)}'
        else:
            yield (record["text"] if suffix == "txt" else json.dumps(record, ensure_ascii=False)) + "\n"


def write_corpus(path: Path, shape: str, size: float) -> None:
    """`size` is before any compression."""
    with OPENERS.get(path.suffix, open)(path, "wb") as file:
        for line in lines(shape):
            if (size := size - file.write(line.encode())) <= 0:
                break
        if path.suffix == ".json":
            file.write(b"}}")


def measure(path: Path, shape: str) -> tuple[int, float, float, float]:
    """The tokens, the seconds of a first and of a second time, and the peak MB."""
    os.environ["LM_CACHE"] = str(path.parent / "cache")
    data = DataConfig(path=str(path), template="{title}\n{body}" if shape == "template" else None)
    seconds = []
    for _ in ("first", "cached"):
        start = time.perf_counter()
        corpus = prepare(data, TokenizerConfig())
        seconds.append(time.perf_counter() - start)
    return len(corpus.train), seconds[0], seconds[1], peak_resident_bytes() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[20, 200])
    parser.add_argument("--formats", choices=SHAPES, nargs="+", default=list(SHAPES))
    arguments = parser.parse_args()
    rows = ["| Format | MB | Tokens | Seconds | Seconds when cached | Peak MB |", "|---|---|---|---|---|---|"]
    sizes = sorted(arguments.megabytes)
    growth = []
    for shape in arguments.formats:
        figures = []
        for megabytes in sizes:
            # A new process each time, since peak memory never goes down.
            with TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
                path = Path(folder) / f"corpus.{SHAPES[shape][0]}"
                write_corpus(path, shape, megabytes * 1e6)
                tokens, first, cached, peak = process.submit(measure, path, shape).result()
            rows.append(f"| {shape} | {megabytes:g} | {tokens:,} | {first:.1f} | {cached:.2f} | {peak:.0f} |")
            print(rows[-1], file=sys.stderr, flush=True)
            figures.append((first, peak))
        times, memory = np.divide(figures[-1], figures[0])
        size = sizes[-1] / sizes[0]
        growth.append(f"{shape}: {size:g}x the file takes {times:.1f}x the time, {memory:.1f}x the memory")
    print("\n".join([*rows, "", *growth] if len(sizes) > 1 else rows))


if __name__ == "__main__":
    main()
