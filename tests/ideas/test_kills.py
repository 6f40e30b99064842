"""A sweep of a plug-in's idea, killed outright at random moments."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import losses_of, runs_in, same_weights, start, wait_until

from lm.train import main

# It has a weight, draws random numbers, adds a loss and looks back.
IDEA = """\
def busy(part, y, context):
    context.add_loss(0.01 * y.square().mean())
    return F.dropout(y, 0.2, part.training) + part.gate * context.earlier(y)
wrap(model, busy, gate=0.1)"""


def outcome(root):
    report = json.loads(Path(root, "default", "report.json").read_text(encoding="utf-8"))
    runs = runs_in(f"{root}/default")
    return report["answer"], report["effects"], [(run.result().val_bpb, losses_of(run)) for run in runs]


def assert_ends_as_the_whole(root):
    assert outcome(root) == outcome("whole")
    pairs = zip(runs_in(f"{root}/default"), runs_in("whole/default"), strict=True)
    assert all(same_weights(*pair) for pair in pairs)


def kill_all(process, children):
    for victim in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.kill()
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()


def written(root):
    folder = Path(root, "default")
    return folder.stat().st_mtime_ns if folder.exists() else None


def sweep_of(plugin, seeds):
    return (
        "-m",
        f"plugins={plugin(busy=IDEA)}",
        "ideas.busy=false,true",
        f"seed={seeds}",
        "train.steps=40",
        "train.save_every=7",
    )


@pytest.mark.integration
def test_a_sweep_killed_in_the_middle_of_a_job_ends_as_one_left_alone(small, plugin):
    def has_saved_with_the_idea():
        return any(run.config()["ideas"] and run.checkpoint("last").exists() for run in runs_in("killed/default"))

    arguments = *small, *sweep_of(plugin, "0")
    process = start(*arguments, "run.root=killed")
    wait_until(has_saved_with_the_idea, process)
    kill_all(process, process.children(recursive=True))
    assert not all(run.has_result() for run in runs_in("killed/default"))
    for root in "killed", "whole":
        main([*arguments, f"run.root={root}"])
    assert_ends_as_the_whole("killed")


@pytest.mark.slow
def test_sweeps_killed_at_random_moments_end_as_one_left_alone(small, plugin):
    arguments = *small, *sweep_of(plugin, "0,1,2")

    def finish(process):
        output = process.communicate(timeout=240)[0]
        assert process.returncode == 0, output

    def started(root):
        """Most of a small sweep's time is imports, where a kill shows nothing."""
        before, process = written(root), start(*arguments, f"run.root={root}")
        wait_until(lambda: written(root) != before, process)
        return process

    process, began = started("whole"), time.monotonic()
    finish(process)
    working = time.monotonic() - began

    # Each sweep is killed again and again until it gets through, and then another begins.
    rng, kills, roots = random.Random(0), 0, ["killed0"]
    while kills < 20:
        process = started(roots[-1])
        try:
            output = process.communicate(timeout=rng.uniform(0, working / 2))[0]
            assert process.returncode == 0, output
            roots.append(f"killed{len(roots)}")
        except subprocess.TimeoutExpired:
            kill_all(process, process.children(recursive=True) if rng.random() < 0.5 else [])
            kills += 1
    finish(start(*arguments, f"run.root={roots[-1]}"))
    print(f"{kills} kills in {len(roots)} sweeps")

    for root in roots:
        assert_ends_as_the_whole(root)
