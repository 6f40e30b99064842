"""`make bench`: print the tables of docs/methods/performance.md."""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from benchmarks.contestants import config_of, matmuls, our_decoding, ours, their_adapters, their_decoding, theirs
from benchmarks.loss_memory import loss_bytes
from benchmarks.race import Laps, race
from lm.ideas.chosen import NO_IDEAS
from lm.ideas.examine import examine
from lm.training.hardware import resolve_hardware

SHAPE = "model=micro model.qk_norm=true model.dropout=0 train.batch_size=8 optim=adamw"
COLUMNS = ["Tokens/s", "Peak MiB", "First lap, s"]

Race = Callable[..., dict[str, Laps]]


def table(*rows: list[str]) -> None:
    header, *body = rows
    print("\n" + "\n".join("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *body)), flush=True)


def figures(name: str, laps: Laps) -> list[str]:
    return [name, f"{laps.rate:,.0f}", f"{laps.peak_memory_bytes / 2**20:,.0f}", f"{laps.first_seconds:.1f}"]


def step(run: Race, hardware: str) -> None:
    shape = f"{SHAPE} {hardware}"
    precision = resolve_hardware(config_of(hardware).hardware).precision
    entries = {
        "transformers, plain": partial(theirs, shape, tuned=False),
        "transformers, tuned": partial(theirs, shape, tuned=True),
        "lm": partial(ours, shape),
        "lm, not compiled": partial(ours, f"{shape} hardware.compile=false"),
        "lm + PLE": partial(ours, f"{shape} model.ple=true"),
    }
    results = run(entries | {"ceiling": partial(matmuls, precision)})
    ceiling = results.pop("ceiling")
    rivals = list(results.values())[:3]
    rows = [[*figures(name, laps), *map(laps.versus, rivals)] for name, laps in results.items()]
    table(["Training step", *COLUMNS, "Against plain", "Against tuned", "Against lm"], *rows)
    print(f"\nMatmul ceiling in {precision}: {ceiling.rate / 1e9:,.0f} GFLOP/s. lm: {gigaflops(shape, results['lm'])}.")


def brief(run: Race, hardware: str) -> None:
    """The main rows of `step`, with only one that has to be compiled."""
    shape = f"{SHAPE} {hardware}"
    entries = {
        "transformers, plain": partial(theirs, shape, tuned=False),
        "lm, not compiled": partial(ours, f"{shape} hardware.compile=false"),
        "lm": partial(ours, shape),
    }
    results = run(entries)
    rows = [[*figures(name, laps), laps.versus(results["transformers, plain"])] for name, laps in results.items()]
    table(["Training step", *COLUMNS, "Against plain"], *rows)


def small(run: Race, hardware: str) -> None:
    """The presets that sweeps spend their time on. transformers has their shape, but none of swift's ideas."""
    rows = []
    for preset in "model=tiny train.batch_size=8", "model=swift":
        shape = f"{preset} model.qk_norm=true model.dropout=0 hardware.compile=false {hardware}"
        bare = f"{shape} optim=adamw ~ideas" if config_of(shape).ideas else f"{shape} optim=adamw"
        entries = {
            "transformers at its shape, plain": partial(theirs, bare, tuned=False),
            "transformers at its shape, tuned": partial(theirs, bare, tuned=True),
            "lm, the same model and optimizer": partial(ours, bare),
            "lm, with the preset's optimizer and ideas": partial(ours, shape),
        }
        results = run(entries)
        rivals = list(results.values())[:2]
        rows += [[f"`{preset}`", *figures(name, laps), *map(laps.versus, rivals)] for name, laps in results.items()]
    table(["Preset", "Training step", *COLUMNS, "Against plain", "Against tuned"], *rows)


def lora(run: Race, hardware: str, precision: str = "auto") -> None:
    """It downloads SmolLM2-135M."""
    model = "train.init_from=hf://HuggingFaceTB/SmolLM2-135M train.lora=16 model.context=512 train.batch_size=1"
    shape = (
        f"{model} data=sotu data.val_fraction=0.0002 hardware.compile=false {hardware} hardware.precision={precision}"
    )
    # The import and the tokens are made once, in a process whose memory is not counted.
    subprocess.run([sys.executable, "-m", "lm.train", *shape.split(), "run.dry=true"], check=True, capture_output=True)
    entries = {
        "transformers and peft": partial(their_adapters, shape),
        "the same, with lm's malloc setting": partial(their_adapters, shape, keeps_memory=True),
        "lm": partial(ours, shape),
        "lm, `loss.sampled_tokens=4096`": partial(ours, f"{shape} loss.sampled_tokens=4096"),
    }
    results = run(entries)
    rivals = list(results.values())[:2]
    rows = [[*figures(name, laps), *map(laps.versus, rivals)] for name, laps in results.items()]
    table(["LoRA step", *COLUMNS, "Against the first", "Against the second"], *rows)


def lora_fp32(run: Race, hardware: str) -> None:
    lora(run, hardware, "fp32")


def gigaflops(settings: str, laps: Laps) -> str:
    config = config_of(settings)
    rate = laps.rate * 3 * examine(config.model, config.tokenizer.vocab_size, 0, NO_IDEAS).forward_flops
    peak = resolve_hardware(config.hardware).peak_flops
    return f"{rate / 1e9:,.0f} GFLOP/s" + (f", {rate / peak:.0%} MFU" if peak else "")


def overhead(run: Race, hardware: str) -> None:
    """At full size this is lost in the noise, so the model is as narrow as can be, with as many tensors and tokens."""
    shape = f"{SHAPE} {hardware} model.d_model=2 model.n_heads=1 model.d_ff=2 hardware.compile=false"
    results = run({"lm": partial(ours, shape), "bare": partial(ours, shape, lightning=False)})
    tokens = config_of(shape).tokens_per_step
    rates = zip(results["lm"].rates, results["bare"].rates, strict=True)
    low, middle, high = statistics.quantiles(1000 * tokens * (1 / whole - 1 / bare) for whole, bare in rates)
    print(f"\nLightning, logging and data loading add {middle:.0f} ms to a step ({low:.0f} to {high:.0f}).")


def presets(run: Race, hardware: str) -> None:
    shapes = ["model=tiny train.batch_size=16 hardware.compile=false", "model=tiny train.batch_size=16"]
    if "gpu" in hardware:
        shapes += ["model=gpt_small", "model=gpt_medium model.context=1024 train.batch_size=64 optim=adamw"]
    else:
        shapes += ["model=gpt_small train.batch_size=1"]
    settings = {shape: f"{shape} model.dropout=0 {hardware}" for shape in shapes}
    results = run({shape: partial(ours, full) for shape, full in settings.items()})
    rows = [[*figures(f"`{shape}`", laps), gigaflops(settings[shape], laps)] for shape, laps in results.items()]
    table(["Preset, no dropout", *COLUMNS, "Model FLOPs"], *rows)


def decoding(run: Race, hardware: str) -> None:
    entries = {"transformers": partial(their_decoding, SHAPE)}
    for name, settings in ("lm", SHAPE), ("lm + PLE", f"{SHAPE} model.ple=true"):
        entries[name] = partial(our_decoding, settings, compile=False)
        entries[f"{name}, compiled"] = partial(our_decoding, settings, compile=True)
    results = run(entries)
    rows = []
    for name, laps in results.items():
        without_ple = laps.versus(results[name.replace(" + PLE", "")]) if "PLE" in name else ""
        rows.append([*figures(name, laps), laps.versus(results["transformers"]), without_ple])
    table(["Decoding", *COLUMNS, "Against transformers", "Against no PLE"], *rows)


def loss(run: Race, hardware: str) -> None:
    rows = []
    for name, batch, chunked in ("plain", 16, False), ("lm", 16, True), ("lm", 160, True):
        rows.append([name, f"{batch} x 1,024", f"{loss_bytes(batch * 1024, chunked=chunked) / 2**20:,.0f}"])
    table(["Loss at mini's shape", "Tokens", "Peak MiB"], *rows)


def against(run: Race, hardware: str, checkout: str) -> None:
    """The same steps here and in another checkout of lm."""
    rows = []
    for shape in "tiny train.batch_size=8 hardware.compile=false", "micro_ple hardware.compile=false", "micro_ple":
        contestant = partial(ours, f"model={shape} {hardware}")
        here, there = run({"here": contestant, "there": contestant}, checkouts={"there": checkout}).values()
        rows.append([f"`model={shape}`", f"{here.rate:,.0f}", f"{there.rate:,.0f}", here.versus(there)])
    table(["Training step", "Tokens/s here", "Tokens/s there", "Here against there"], *rows)


def main() -> None:
    parts = {part.__name__: part for part in (brief, step, small, overhead, presets, decoding, lora, lora_fp32, loss)}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=["step", "small", "overhead", "presets", "decoding", "loss"]
    )
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--against", metavar="CHECKOUT", help="only compare the training step with another checkout's")
    args = parser.parse_args()
    if args.against:
        if not Path(args.against, "benchmarks").is_dir():
            parser.error(f"{args.against} is not a checkout of lm")
        parts["against"] = partial(against, checkout=str(Path(args.against).absolute()))
        args.only = ["against"]
    hardware = resolve_hardware(config_of(f"hardware={args.device}").hardware)
    print(f"{hardware.name}, {torch.get_num_threads()} threads, {hardware.precision}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as compile_cache:
        run = partial(race, device=hardware.device, rounds=args.rounds, compile_cache=compile_cache)
        for name in sorted(args.only, key=list(parts).index):  # a process started after `loss` inherits its peak
            parts[name](run, f"hardware={args.device}")


if __name__ == "__main__":
    main()
