"""Budgets in FLOPs and minutes, ladders, reuse across names, and training a run further."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from helpers import job_of, losses_of, runs_in, same_weights, train

from lm.config.expand import expand
from lm.launch import cost
from lm.launch.planning.plan import Plan
from lm.storage.records import Variant
from lm.storage.sweep_record import Timing, read_sweep_record
from lm.train import main
from lm.training.module import TrainingModule


@pytest.fixture
def unbudgeted(small):
    return [word for word in small if not word.startswith("train.steps")]


def test_flops_and_tokens_per_parameter_are_met_to_the_nearest_step(unbudgeted):
    for more in [], ["model.ple=true"], ["ideas.gated_attention=true"]:
        job = job_of(*unbudgeted, *more, "train.flops=3e9")
        assert abs(job.tokens * job.flops_per_token - 3e9) <= 32 * job.flops_per_token
        job = job_of(*unbudgeted, *more, "train.tokens_per_parameter=2")
        assert abs(job.tokens - 2 * job.model_facts.parameters) <= 32


@pytest.mark.real("clock")
def test_minutes_are_timed_once_and_a_ladder_extends_the_baseline(unbudgeted, capsys):
    arguments = "-m", *unbudgeted, "train.minutes=0.002", "model.n_layers=1,6", "ablation.ladder=[1,2]"
    main([*arguments, "seed=0"])
    assert "Timing the steps of 2 arms in turns" in capsys.readouterr().out
    main([*arguments, "seed=0,1", "ablation.ladder=[]", "run.name=second"])
    output = capsys.readouterr().out
    assert ("Timing" in output, output.count("copied from runs/default")) == (False, 2)

    steps = {job.folder.path.name: job.steps for job in planned(*arguments[1:], "seed=0").jobs}
    shallow, deep, rung = read_sweep_record(Path("runs/default")).jobs
    assert steps == {run.path.name: run.result().steps for run in runs_in("runs/default")}
    assert [steps[job.folder] for job in (shallow, deep)] == [
        max(1, round(0.12 / job.timing.seconds)) for job in (shallow, deep)
    ]
    assert (rung.rung, rung.levels, rung.timing, steps[rung.folder]) == (
        2,
        shallow.levels,
        shallow.timing,
        2 * steps[shallow.folder],
    )
    stored = {run.path.name: run.manifest().variant for run in runs_in("runs/default")}
    assert (stored[shallow.folder], stored[rung.folder]) == (
        None,
        Variant("rung", {"train.steps": steps[rung.folder]}, 2),
    )
    assert len({(run.config()["model"]["n_layers"], run.result().steps) for run in runs_in("runs/second")}) == 2
    assert len(json.loads(Path("runs/default/report.json").read_text())["arms"]) == 2

    shutil.rmtree("runs/.timings")
    main([f"run.resume=runs/default/{deep.folder}"])
    assert f"{steps[deep.folder]:,} steps" in capsys.readouterr().out


def planned(*words):
    plan = Plan(expand(list(words)), "")
    cost.time_arms(plan)
    return plan


def test_a_ladder_is_made_for_each_level_of_by(unbudgeted):
    plan = Plan(
        expand(
            [
                *unbudgeted,
                "train.steps=8,16",
                "model.ple=false,true",
                "ablation.by=train.steps",
                "ablation.ladder=[0.5,2]",
            ]
        ),
        "",
    )
    derived = [job for job in plan.jobs if job.origin.variant.role == "rung"]
    rungs = [(job.origin.arm["train.steps"], job.config.model.ple, job.steps) for job in derived]
    assert rungs == [(8, False, 4), (8, False, 16), (16, False, 8), (16, False, 32)]
    assert len({job.folder for job in plan.jobs}) == 8


@pytest.mark.parametrize("arms", [2, 5])
def test_the_error_of_a_ratio_of_times_covers_it_whatever_the_machine_does(arms):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(400):
        laps = np.arange(1, arms + 1) * np.exp(rng.normal(0, 0.5, (10, 1)) + rng.normal(0, 0.1, (10, arms)))
        one, two, *_ = cost.summarise(list("abcde"[:arms]), laps)
        covered += abs(np.log(two.seconds / one.seconds / 2)) < 1.96 * np.hypot(one.error, two.error)
    assert 0.92 <= covered / 400 <= 0.98


def test_arms_are_compared_only_by_times_that_were_taken_in_turns():
    entries = [(0, Timing(1, 0, "a")), (1, Timing(9, 0, "b"))]
    group, known = cost.best_group(["a", "b"], entries)
    assert (group, list(known)) == (0, ["a"])
    [added] = cost.on_scale_of(known, [Timing(3, 0.03, "a"), Timing(6, 0.04, "b")])
    assert (added.key, added.seconds, added.error) == ("b", pytest.approx(2), pytest.approx(0.05))
    entries.append((group, added))
    assert [cost.best_group(keys, entries)[1]["b"].seconds for keys in (["b"], ["a", "b"])] == [9, added.seconds]


def test_only_a_whole_run_is_reused_and_never_under_config(small, capsys):
    first = train(*small)
    main(["-m", "--config", str(first.path / "config.yaml"), "run.name=again"])
    (runs_in("runs/again")[0].model / "model.safetensors").unlink()
    (first.path / "result.json").write_text("")
    main(["-m", *small, "run.name=third"])
    assert "copied" not in capsys.readouterr().out
    assert losses_of(runs_in("runs/third")[0]) == losses_of(first)


def test_a_finished_run_is_trained_further_on_new_batches(small, in_step, monkeypatch, capsys):
    seen, original = [], TrainingModule.training_step
    monkeypatch.setattr(
        TrainingModule,
        "training_step",
        lambda module, batch: seen.append(batch.inputs.tolist()) or original(module, batch),
    )
    long, short = train(*small, "train.steps=16"), train(*small)
    before, further = (
        {file: file.read_bytes() for file in short.path.rglob("*.*")},
        [f"run.extend={short.path}", "train.steps=16"],
    )
    extended = train(*further)
    assert seen[16:] == seen[:16]
    assert len({long.path, short.path, extended.path}) == 3
    assert all(file.read_bytes() == content for file, content in before.items())
    assert losses_of(extended)[:8] == losses_of(short)
    assert (extended.result().steps, extended.result().tokens) == (16, long.result().tokens)
    assert extended.result().val_bpb < short.result().val_bpb

    in_step(9, lambda _: signal.raise_signal(signal.SIGINT))
    for more, expected in (["run.name=b"], "saved at step 9"), (["train.steps=8"], "larger"), (["seed=1"], "seed=0"):
        with pytest.raises(SystemExit):
            main([*further, *more])
        assert expected in capsys.readouterr().err
    [stopped] = runs_in("runs/b")
    main([f"run.resume={stopped.path}"])
    assert same_weights(stopped, extended)
