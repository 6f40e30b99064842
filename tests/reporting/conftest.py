"""Run folders with planted results. Each starts from the files of a run that was really trained."""

import copy
import functools
import io
import itertools
import math
import pickle
import random
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import asdict, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import yaml

from lm.model.config import ModelConfig
from lm.schema import Config
from lm.storage import metrics
from lm.storage.folder import RunFolder
from lm.storage.records import Failure, TextBlocks
from lm.storage.sweep_record import PlannedJob, Question, SweepRecord
from lm.train import main

TOGGLES = {"model.ple": [False, True], "model.qk_norm": [False, True], "model.dropout": [0, 0.1]}
RATES = [0.003, 0.01, 0.03, 0.1]


@functools.cache
def real_files():
    """The config, the manifest, the result and the last row of metrics that training writes today."""
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        for number in range(400):
            Path(folder, f"{number}.txt").write_text(f"{number} squared is {number**2}.", encoding="utf-8")
        model = "model.n_layers=1 model.d_model=8 model.n_heads=1 model.context=16 tokenizer.vocab_size=300"
        training = "train.steps=2 optim.warmup=0 hardware=cpu hardware.precision=fp32 wandb.mode=disabled"
        main([*model.split(), *training.split(), f"data.path={folder}/*.txt", f"run.root={folder}"])
        [run] = map(RunFolder, Path(folder).glob("default/*seed0-*"))
        return run.config(), run.manifest(), run.result(), run.metrics()[-1]


def planted_result(bpb, **changes):
    """A real result with another score, which is the same all over its text."""
    real = real_files()[2]
    scores = {"val_loss": 2.5 * bpb, "val_bpb": bpb, "best_val_bpb": bpb, "counts_bpb": 3.0, "flops": 0}
    result = replace(real, **scores | changes)
    final, best = (score * math.log(2) for score in result.scores()[:2])
    sizes = real.val_blocks.bytes
    details = {
        "val_blocks": TextBlocks(sizes, [final * size for size in sizes], [best * size for size in sizes]),
        "val_parts": [replace(part, nats=final * part.bytes, best_nats=best * part.bytes) for part in real.val_parts],
        "best_step": result.steps,
    }
    return replace(result, **details | changes)


@functools.cache
def as_yaml(pickled_section):
    """Runs have most sections in common, and writing YAML is slow."""
    return yaml.safe_dump(dict([pickle.loads(pickled_section)]), sort_keys=False, allow_unicode=True).encode()


class Lab:
    """A folder of runs. Each run is newer than the one before."""

    def __init__(self, folder):
        self.folder = folder
        self.count = 0
        self.random = random.Random(0)

    def run(self, bpb, seed=0, keys=None, *, under="", choices=None, result=None, **manifest):
        """`bpb` is a score, or "diverged", "failed" or "unfinished". `result` replaces fields of result.json."""
        self.count += 1
        run = RunFolder(self.folder / under / f"run{self.count}-seed{seed}")
        real_config, real_manifest, *_ = real_files()
        config = copy.deepcopy(real_config) | {"model": asdict(ModelConfig()), "seed": seed}
        defaults = asdict(Config())
        config["tokenizer"] = defaults["tokenizer"]
        config["data"] |= {"path": None}
        config["optim"] |= {"lr": 0.02, "betas": [0.9, 0.95], "warmup": 10}
        config["hardware"] = defaults["hardware"] | {"compile": False}
        config["train"] |= {"steps": 200}
        config["run"] |= {"root": "runs", "name": self.folder.name}
        config["wandb"] |= {"mode": "offline"}
        for key, value in (keys or {}).items():
            *sections, name = key.split(".")
            if key.startswith("ideas.") and keys.get(".".join(key.split(".")[:2])) is False:
                continue  # an idea that is off is not stored
            table = config
            for section in sections:
                table = table.setdefault(section, {})
            table[name] = table.get(name, {}) if sections == ["ideas"] else value
        sections = sorted(config.items(), key=lambda item: item[0] == "seed")
        run.path.mkdir(parents=True, exist_ok=True)
        (run.path / "config.yaml").write_bytes(b"".join(as_yaml(pickle.dumps(section)) for section in sections))
        origin = {
            "id": f"{self.count:08x}",
            "created": (datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=self.count)).isoformat(),
            "command": "python -m lm.train",
            "choices": {"model": "tiny", "optim": "muon"} | (choices or {}),
            "code_hash": "code",
            "git_commit": None,
            "hardware": real_manifest.hardware | {"name": "a CPU"},
            "data_fingerprint": "data",
            "val_fingerprint": "text",
            "tokenizer_fingerprint": "tokenizer",
            "steps": config["train"]["steps"],
            "folder": None,
        }
        run.write(replace(real_manifest, **origin | manifest))
        if bpb in ("diverged", "failed"):
            run.append_metrics({metrics.STEP: 50, metrics.TOKENS: 102400, metrics.SECONDS: 7, metrics.VAL_BPB: 3.4})
            run.write(Failure(bpb == "diverged", 70, "The loss is nan." if bpb == "diverged" else "Out of memory."))
        elif bpb != "unfinished":
            self._finish(run, bpb, config["model"]["ple"], config["train"]["steps"] or 200, result or {})
        return run

    def _finish(self, run, bpb, ple, steps, changes):
        seconds, tokens = (33.0 if ple else 30.0) * steps / 200, steps * 2048
        for share in 0.25, 0.5, 0.75, 1:
            row = {metrics.STEP: round(share * steps), metrics.TOKENS: share * tokens, metrics.SECONDS: share * seconds}
            now = bpb + 0.2 / share - 0.2
            run.append_metrics(real_files()[3] | row | {metrics.VAL_BPB: now, metrics.TRAIN_LOSS: 2.4 * now})
        costs = {
            "steps": steps,
            "tokens": tokens,
            "passes": tokens / 10**7,
            "parameters": 1_524_416 if ple else 950_912,
            "flops_per_token": 6 * 10**6,
            "train_seconds": seconds,
            "val_seconds": 1,
            "tokens_per_second": tokens / seconds,
            "decode_tokens_per_second": 900,
            "peak_memory_bytes": 2**29,
        }
        run.write(planted_result(bpb, **costs | changes))

    def noisy(self, bpb, seed):
        """Seeds shift every arm alike, by far more than pairs differ."""
        return bpb if isinstance(bpb, str) else bpb + 0.004 * seed + self.random.gauss(0, 0.001)

    def sweep(
        self, axes, score, seeds=(0, 1, 2), *, sets=None, tuned=(), cells=None, record=True, extra=None, **question
    ):
        """`score(levels, seed)` may also be "absent" or "skipped". `sets` has the keys of each named arm or option.

        `extra(levels)` gives more arguments for `run`, and may give `keys` and a `timing`.
        """
        jobs = []
        cells = cells or itertools.product(*axes.values())
        for cell, seed in itertools.product(cells, seeds):
            levels = dict(zip(axes, cell, strict=True))
            bundles = {name: level for name, level in levels.items() if "." not in name}
            keys = {key: value for level in bundles.values() for key, value in sets[level].items()}
            keys |= {name: level for name, level in levels.items() if name not in bundles}
            arm, bpb = bundles.pop("arm", None), self.noisy(score(levels, seed), seed)
            if bpb == "skipped":
                jobs.append(PlannedJob(levels, seed, None, "there is no GPU"))
            else:
                more = dict(extra(levels)) if extra else {}
                keys, timing = keys | more.pop("keys", {}), more.pop("timing", None)
                run = None if bpb == "absent" else self.run(bpb, seed, keys, arm=arm, choices=bundles, **more)
                jobs.append(PlannedJob(levels, seed, run.path.name if run else "absent", None, timing=timing))
        self.record = SweepRecord("python -m lm.train -m", axes, list(tuned), jobs, Question(**question))
        if record:
            self.record.write(self.folder)
        return self.folder

    def amend(self, **changes):
        self.record = replace(self.record, **changes)
        self.record.write(self.folder)
        return self.folder

    def ladder(self, levels, score, multiples, seeds=(0, 1, 2), *, keys=None, timing=None):
        """Add rungs for the baseline of these levels to the latest sweep. `score(steps)` is the baseline's."""
        jobs = list(self.record.jobs)
        for multiple, seed in itertools.product(multiples, seeds):
            steps = round(levels.get("train.steps", 200) * multiple)
            settings = (
                {key: level for key, level in levels.items() if "." in key} | (keys or {}) | {"train.steps": steps}
            )
            run = self.run(self.noisy(score(steps), seed), seed, settings, rung=multiple)
            jobs.append(PlannedJob(levels, seed, run.path.name, None, multiple, timing))
        return self.amend(jobs=jobs, question=replace(self.record.question, ladder=sorted([1, *multiples])))

    def toggles(self, **options):
        """PLE helps by 0.027, dropout hurts by 0.021, and qk-norm does nothing."""
        return self.sweep(TOGGLES, lambda at, _: 2 - 0.027 * at["model.ple"] + 0.21 * at["model.dropout"], **options)

    def rates(self, **options):
        """Without qk-norm the best rate is 0.01 and the highest diverges; with it, the highest is best, by 0.03."""

        def score(at, _):
            rate = at["optim.lr"]
            if at["model.qk_norm"]:
                return 1.97 + 0.01 * math.log(rate / 0.1) ** 2
            return "diverged" if rate == 0.1 else 2 + 0.06 * math.log(rate / 0.01) ** 2

        return self.sweep({"model.qk_norm": [False, True], "optim.lr": RATES}, score, **options)


@pytest.fixture(autouse=True)
def with_figures(quick_parts, monkeypatch):
    """Every kind of report must be one that can be drawn."""
    monkeypatch.setattr("lm.reporting.answers.FIGURE_FORMATS", ["svg"])


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path / "sweep")
