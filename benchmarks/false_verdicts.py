"""How often does a sweep give a verdict, where its arms differ in nothing but the order of their batches?"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

import lm
from lm.reporting import Report, analyse
from lm.reporting.statistics.verdicts import judge_fixed_design

ARMS = 64
DRAWS = 1000
SMALL_RUNS = [
    *("model=tiny", "model.d_model=32", "model.context=32", "tokenizer.vocab_size=512", "data.val_fraction=0.005"),
    *("train.steps=100", "train.batch_size=8", "train.eval_every=100", "run.jobs=auto", "wandb.mode=disabled"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("runs"), help="where the runs go")
    place = f"run.root={parser.parse_args().root}", "run.name=false_verdicts"
    results = lm.sweep(*SMALL_RUNS, *place, f"train.batch_order=range({ARMS})", "seed=0,1,2")
    report = analyse(results.folder, planned_only=True)
    for changes in 1, 3, 15:
        print(f"Sweeps of a baseline and {changes} more that give any verdict: {share_fooled(report, changes):.1%}")


def share_fooled(report: Report, changes: int) -> float:
    [factor] = report.compared
    scores = report.scores()
    rng = random.Random(0)
    fooled = 0
    for _ in range(DRAWS):
        levels = rng.sample(factor.levels, changes + 1)
        drawn = {arm: own for arm, own in scores.items() if arm[factor.name] in levels}
        effects = judge_fixed_design(
            [replace(factor, levels=levels)], drawn, None, report.margin, report.analyses
        ).effects
        fooled += any(effect.verdict != "cannot tell" for effect in effects)
    return fooled / DRAWS


if __name__ == "__main__":
    main()
