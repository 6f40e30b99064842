"""The time and memory that it takes to read a made-up log, and what `lm serve` adds to a reply."""

import argparse
import json
import random
import re
import resource
import subprocess
import sys
import time
from datetime import datetime, timedelta
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import lm
from lm.data.config import DataConfig
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import survey

ROUNDS = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, help="read a log of so many")
    parser.add_argument("--serve", metavar="RUN", help="time this chat model's replies, with and without the server")
    args = parser.parse_args()
    if args.messages:
        time_reading(args.messages)
    if args.serve:
        time_serving(args.serve)


def write_log(path: Path, messages: int) -> None:
    """5,000 speakers in 20 channels, with a link in every twentieth message."""
    rng = random.Random(0)
    words = ["".join(rng.choices("etaoinshrdlu", k=rng.randint(2, 8))) for _ in range(5000)]
    now = datetime(2020, 1, 1)
    with path.open("w") as file:
        for number in range(messages):
            now += timedelta(seconds=rng.expovariate(1 / 120))
            text = " ".join(rng.choices(words, k=rng.randint(2, 18))) + "."
            link = "" if number % 20 else f" https://example.com/{number}"
            row = {"author": rng.choice(words), "content": text + link, "channel": rng.randrange(20), "time": str(now)}
            print(json.dumps(row), file=file)


def time_reading(messages: int) -> None:
    with TemporaryDirectory() as folder:
        write_log(path := Path(folder, "log.jsonl"), messages)
        began, worked = time.monotonic(), time.process_time()
        survey(Reader(find_source("data.path", str(path)), DataConfig()))
        seconds = f"{time.monotonic() - began:.1f} s ({time.process_time() - worked:.1f} s of CPU)"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{messages:,} messages: {seconds}, at most {peak / 1e6:,.0f} MB")


def time_serving(run: str) -> None:
    model = lm.load(run)
    messages = [{"role": "user", "content": "What shall we do?"}]
    command = [sys.executable, "-m", "lm", "serve", run, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        [port] = re.findall(r":(\d+)/v1", server.stdout.readline())
        connection = HTTPConnection("127.0.0.1", int(port))
        for stream in False, True:
            alone, added = [], []
            for seed in range(ROUNDS):
                body = json.dumps({"messages": messages, "seed": seed, "stream": stream})
                began = time.perf_counter()
                "".join(model.chat(messages, seed=seed))
                alone.append(time.perf_counter() - began)
                time.sleep(0.02)  # for torch's idle threads to give up the cores
                began = time.perf_counter()
                connection.request("POST", "/v1/chat/completions", body)
                connection.getresponse().read()
                added.append(time.perf_counter() - began - alone[-1])
                time.sleep(0.02)
            print(f"stream={stream}: a reply takes {1000 * median(alone):.1f} ms, and {1000 * median(added):.1f} more")
        server.terminate()


if __name__ == "__main__":
    main()
