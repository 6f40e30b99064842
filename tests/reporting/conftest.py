"""Run folders with planted results, written through the classes that training uses."""

import itertools
import math
import random
from dataclasses import asdict
from datetime import UTC, datetime, timedelta

import pytest

from lm.model.config import ModelConfig
from lm.runs import metrics
from lm.runs.folder import Failure, Manifest, Result, RunFolder
from lm.runs.sweep_record import PlannedJob, SweepRecord

TOGGLES = {"model.ple": [False, True], "model.qk_norm": [False, True], "model.dropout": [0, 0.1]}
RATES = [0.003, 0.01, 0.03, 0.1]


class Lab:
    """A folder of runs. Each run is newer than the one before."""

    def __init__(self, folder):
        self.folder = folder
        self.count = 0
        self.random = random.Random(0)

    def run(self, bpb, seed=0, keys=None, *, under="", choices=None, **manifest):
        """`bpb` is a score, or "diverged", "failed" or "unfinished"."""
        self.count += 1
        run = RunFolder(self.folder / under / f"run{self.count}-seed{seed}")
        config = {
            "model": asdict(ModelConfig()),
            "data": {"path": None},
            "optim": {"lr": 0.02, "betas": [0.9, 0.95]},
            "hardware": {"precision": "auto", "compile": False},
            "train": {"steps": 200, "micro_batch_size": None},
            "run": {"root": "runs", "name": self.folder.name, "resume": None},
            "wandb": {"mode": "offline", "project": "lm", "entity": None},
            "seed": seed,
        }
        for key, value in (keys or {}).items():
            section, name = key.split(".")
            config[section][name] = value
        run.write_config(config)
        origin = {
            "id": f"{self.count:08x}",
            "created": (datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=self.count)).isoformat(),
            "command": "python -m lm.train",
            "choices": {"model": "tiny", "optim": "muon"} | (choices or {}),
            "arm": None,
            "code_hash": "code",
            "git_commit": None,
            "packages": {},
            "hardware": {"device": "cpu", "name": "a CPU", "devices": 1},
            "precision": "fp32",
            "data_fingerprint": "data",
            "val_fingerprint": "text",
            "tokenizer_fingerprint": "tokenizer",
            "resumed_with": [],
        }
        run.write(Manifest(**origin | manifest))
        if bpb in ("diverged", "failed"):
            run.append_metrics({metrics.STEP: 50, metrics.TOKENS: 102400, metrics.SECONDS: 7, metrics.VAL_BPB: 3.4})
            run.write(Failure(bpb == "diverged", 70, "The loss is nan." if bpb == "diverged" else "Out of memory."))
        elif bpb != "unfinished":
            self._finish(run, bpb, config["model"]["ple"])
        return run

    def _finish(self, run, bpb, ple):
        seconds = 33.0 if ple else 30.0
        for step in range(50, 201, 50):
            row = {metrics.STEP: step, metrics.TOKENS: step * 2048, metrics.SECONDS: seconds * step / 200}
            run.append_metrics(row | {metrics.VAL_BPB: bpb + 40 / step - 0.2})
        size = 1_524_416 if ple else 950_912
        run.write(Result(200, 409600, size, 6 * 10**6, 5.0, bpb, bpb, 9999, seconds, 1, 409600 / seconds, 900, 2**29))

    def noisy(self, bpb, seed):
        """Seeds shift every arm alike, by far more than pairs differ."""
        return bpb if isinstance(bpb, str) else bpb + 0.004 * seed + self.random.gauss(0, 0.001)

    def sweep(self, axes, score, seeds=(0, 1, 2), *, sets=None, tuned=(), cells=None, record=True):
        """`score(levels, seed)` may also be "absent" or "skipped". `sets` has the keys of each named arm or option."""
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
                name = "absent" if bpb == "absent" else self.run(bpb, seed, keys, arm=arm, choices=bundles).path.name
                jobs.append(PlannedJob(levels, seed, name, None))
        if record:
            SweepRecord("python -m lm.train -m", axes, list(tuned), jobs).write(self.folder)
        return self.folder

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


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path / "sweep")
