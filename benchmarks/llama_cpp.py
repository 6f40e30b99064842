"""`python -m benchmarks.llama_cpp`: decoding speed in llama.cpp, with and without PLE. It runs llama-bench."""

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks.__main__ import table
from benchmarks.contestants import config_of
from benchmarks.race import Laps
from lm.convert.exporting.gguf_model import GGUF_FILE, write_gguf
from lm.data.corpus import prepare
from lm.model.init import fresh_model, parameter_count

ARMS = {"llama": "model/arch=llama", "gemma": "model/arch=gemma", "gemma + PLE": "model/arch=gemma model.ple=true"}
TOKENS = 128


def write_model(settings: str, folder: Path) -> int:
    """Untrained, which costs the same. Returns the number of parameters."""
    config = config_of(settings)
    tokenizer = prepare(config.data, config.tokenizer).tokenizer
    model = fresh_model(config.model, tokenizer.vocab_size, tokenizer.eod_id, seed=0)
    folder.mkdir()
    write_gguf(folder, model, tokenizer)
    return parameter_count(model)


def tokens_per_second(file: Path, threads: int) -> float:
    options = f"--n-prompt 0 --n-gen {TOKENS} --repetitions 1 --threads {threads} --n-gpu-layers 0 --output json"
    done = subprocess.run(["llama-bench", "--model", file, *options.split()], capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ts"]


def compare(preset: str, rounds: int, threads: int, scratch: Path) -> None:
    files = {arm: scratch / arm / GGUF_FILE for arm in ARMS}
    sizes = {arm: write_model(f"model={preset} {settings}", files[arm].parent) for arm, settings in ARMS.items()}
    laps = {arm: Laps() for arm in ARMS}
    for number in range(rounds):
        for arm in list(ARMS)[:: 1 if number % 2 else -1]:  # in turns, so that the machine's drift hits all alike
            laps[arm].rates.append(tokens_per_second(files[arm], threads))
    rows = [[arm, f"{sizes[arm]:,}", f"{own.rate:,.0f}", own.versus(laps["gemma"])] for arm, own in laps.items()]
    table([f"{preset} in llama.cpp, fp32, {threads} threads", "Parameters", "Tokens/s", "Against gemma"], *rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["micro", "mini"], help="presets")
    parser.add_argument("--rounds", type=int, default=15, help="at least 2")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    if not shutil.which("llama-bench"):
        parser.error("llama-bench is not on the PATH. docs/guides/export.md says how to install llama.cpp.")
    for preset in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            compare(preset, arguments.rounds, arguments.threads, Path(scratch))


if __name__ == "__main__":
    main()
