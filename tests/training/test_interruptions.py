"""Signals, crashes, full disks and damage: nothing is lost, and repeating the command ends in the same place."""

import random
import resource
import signal
import time

import pytest
import torch
from helpers import as_soon_as, job_of, kill_job, losses_of, same_weights, train
from wandb_files import read_offline_runs

import lm
from lm.storage.checkpoint import load_checkpoint
from lm.train import main
from lm.training.recorder import Recorder

# Dropout, accumulation and Muon, over several passes.
HARD = "model.ple=true", "train.micro_batch_size=2", "data.max_tokens=700", "train.steps=40", "train.eval_every=null"


def failure(arguments, capsys, status=1):
    with pytest.raises(SystemExit) as exit:
        main(list(arguments))
    assert exit.value.code == status
    return capsys.readouterr().err


@pytest.fixture
def stopped(small, in_step, capsys):
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    failure(small, capsys, 130)
    return job_of(*small).folder


@pytest.mark.parametrize(("number", "status", "extra"), [(2, 130, "optim=muon"), (15, 143, "hardware.precision=fp16")])
def test_a_signal_saves_at_the_step_boundary_and_the_run_resumes_exactly(small, in_step, capsys, number, status, extra):
    arguments = *small, *HARD, extra, "train.log_every=3"
    whole = train(*arguments, "run.name=whole")
    in_step(17, lambda _: signal.raise_signal(number))
    assert "saved at step 17" in failure(arguments, capsys, status)
    resumed = train(*arguments)
    assert "Resuming from step 17" in capsys.readouterr().out
    assert same_weights(resumed, whole)
    assert losses_of(resumed) == losses_of(whole)


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_runs_killed_at_random_moments_end_as_the_uninterrupted_one(small):
    arguments = *small, *HARD, "train.save_every=2", "train.steps=90"
    whole, run, rng = train(*arguments, "run.name=whole"), job_of(*arguments).folder, random.Random(0)
    for step in sorted(rng.sample(range(1, 70), 3)):
        with (
            as_soon_as(
                lambda step=step: len(run.metrics()) >= step, lambda: time.sleep(rng.uniform(0, 0.03)) or kill_job()
            ),
            pytest.raises(lm.UserError, match="SIGKILL"),
        ):
            lm.fit(*arguments)
    assert run.status() == "failed"
    assert same_weights(train(*arguments), whole)
    assert losses_of(run) == losses_of(whole)
    assert not list(run.path.rglob("*.partial"))


def test_a_signal_that_also_kills_the_compiler_is_a_plain_stop(small, in_step, capsys):
    def interrupt(_):
        signal.raise_signal(signal.SIGINT)
        raise RuntimeError("g++ was killed")

    in_step(1, interrupt)
    assert "Stopped" in failure(small, capsys, 130)


def saved_step(run):
    return load_checkpoint(run.checkpoint("last"))["tally"]["step"]


def run_out_of_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


def test_saving_by_time(small, in_step):
    small = [*small, "train.eval_every=100"]
    run, saved = job_of(*small).folder, []
    in_step(4, lambda _: saved.append(saved_step(run)))
    train(*small, "train.save_minutes=1e-9")
    assert saved == [3]


def test_a_failure_in_a_step_keeps_the_steps_before_it(small, in_step, capsys):
    arguments = *small, "train.eval_every=100", "train.micro_batch_size=2"
    in_step(8, run_out_of_memory)
    assert "train.micro_batch_size" in failure(arguments, capsys)
    assert saved_step(job_of(*arguments).folder) == 7
    resumed = train(*arguments)
    assert resumed.failure() is None
    assert same_weights(resumed, train(*arguments, "run.name=whole"))


EMA = "callbacks.ema._target_=lightning.pytorch.callbacks.EMAWeightAveraging"
EARLY_END = "callbacks=early_stopping callbacks.early_stopping.min_delta=9 callbacks.early_stopping.patience=1"


@pytest.mark.parametrize(("step", "words"), [(3, "ideas.weight_average=true"), (8, "seed=0"), (8, EMA), (6, EARLY_END)])
def test_a_failure_in_validation_loses_no_step(small, monkeypatch, capsys, step, words):
    arguments = *small, *words.split(), "train.eval_every=3"
    whole, run = train(*arguments, "run.name=whole"), job_of(*arguments).folder
    validate = Recorder._validate

    def failing(recorder):
        if recorder.state.step == step:
            assert saved_step(run) == step  # already, since a process that is killed can save nothing
            run_out_of_memory()
        return validate(recorder)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "_validate", failing)
        assert "Out of memory" in failure(arguments, capsys)
    assert same_weights(train(*arguments), whole)
    assert f"Resuming from step {step}." in capsys.readouterr().out
    assert losses_of(run) == losses_of(whole)
    assert (run.result().steps, run.result().stopped_early) == (whole.result().steps, words == EARLY_END)


def test_a_failure_after_the_last_validation_loses_no_step(small, monkeypatch, in_step, capsys):
    with monkeypatch.context() as patch:
        patch.setattr("lm.training.fit.count_losses", run_out_of_memory)
        failure(small, capsys)
    in_step(1, lambda _: pytest.fail("It trained again."))
    assert train(*small).result().steps == 8


@pytest.mark.integration
def test_a_resume_keeps_its_wandb_id(small, in_step, capsys):
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    failure([*small, "wandb.mode=offline"], capsys, 130)
    time.sleep(1)  # W&B names its folders by the second
    before, after = read_offline_runs(train(*small, "wandb.mode=offline").path)
    assert before.id == after.id
    assert after.may_resume  # or `wandb sync` would replace the first sitting's history
    assert [row["step"] for row in before.history + after.history] == list(range(1, 9))


@pytest.mark.integration
def test_the_result_is_written_before_wandb_ends_and_that_wait_is_bounded(small, monkeypatch, capsys):
    import wandb

    arguments, finish, seen = [*small, "wandb.mode=offline"], wandb.Run.finish, []

    def timing_out(run, *given):
        seen.append((job_of(*arguments).folder.status(), run.settings.finish_timeout))
        finish(run, *given)
        raise TimeoutError("Timed out finishing run.")

    monkeypatch.setattr(wandb.Run, "finish", timing_out)
    train(*arguments)
    assert seen == [("finished", 120)]
    assert "Timed out" in capsys.readouterr().err


def test_the_stored_config_follows_a_resume_with_a_smaller_micro_batch(small, stopped):
    before = stopped.config()
    main([f"run.resume={stopped.path}", "train.micro_batch_size=1"])
    assert stopped.config() == before | {"train": before["train"] | {"micro_batch_size": 1}}
    assert stopped.manifest().changed_settings == [{"step": 5, "key": "train.micro_batch_size", "was": None}]


def test_a_loss_that_is_not_finite_names_its_step_and_keeps_the_last_good_checkpoint(small, in_step, capsys):
    arguments = *small, "train.log_every=100", "train.eval_every=100", "train.save_every=4"
    in_step(6, lambda module: module.model.norm.weight.data.fill_(torch.inf))
    message = failure(arguments, capsys)
    assert "step 6" in message
    assert "optim.lr" in message
    kept = load_checkpoint(job_of(*arguments).folder.checkpoint("last"))
    assert kept["tally"]["step"] == 4
    assert all(weight.isfinite().all() for weight in kept["model"].values())
    assert "diverged before" in failure(arguments, capsys)


@pytest.mark.parametrize("damage", [lambda b: b[:5000], lambda b: b"", lambda b: b[:90_000] + b"oops" + b[90_004:]])
def test_a_damaged_checkpoint_is_named_and_left_alone(small, stopped, capsys, damage):
    path, rows = stopped.checkpoint("last"), stopped.metrics()
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert f"{path} is damaged" in failure(small, capsys)
    assert (path.read_bytes(), stopped.metrics()) == (damaged, rows)


def test_a_full_disk_keeps_the_last_checkpoint(small, stopped, capsys):
    before, limits = stopped.checkpoint("last").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 20_000, limits[1]))
    try:
        message = failure(small, capsys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "last.ckpt" in message
    assert "Free some space" in message
    assert stopped.checkpoint("last").read_bytes() == before
    assert sorted(file.name for file in (stopped.path / "checkpoints").iterdir()) == [
        "best.ckpt",
        "config.json",
        "last.ckpt",
        "tokenizer.model",
    ]
    assert same_weights(train(*small), train(*small, "run.name=whole"))


def test_two_processes_cannot_write_one_run(small, stopped, capsys):
    with stopped.locked():
        assert "Another process" in failure(small, capsys)
    assert stopped.status() == "unfinished"


def test_run_resume_goes_on_under_newer_code_but_not_other_settings(small, stopped, capsys, monkeypatch):
    whole = train(*small, "run.name=whole")
    for module in "storage.identity", "launch.planning.planner", "training.fit":
        monkeypatch.setattr(f"lm.{module}.code_hash", lambda: "newer")
    assert "seed=0" in failure([f"run.resume={stopped.path}", "seed=1"], capsys)
    main([f"run.resume={stopped.path}"])
    assert same_weights(stopped, whole)
    assert [(change["step"], change["code_hash"]) for change in stopped.manifest().resumed_with] == [(5, "newer")]
