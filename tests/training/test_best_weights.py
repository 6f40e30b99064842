"""A run's model is the one that scored best."""

import json
import shutil

import pytest
from helpers import job_of, same_weights, train

import lm
from lm import cli
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model
from lm.train import main


@pytest.fixture
def overfitting(small):
    return [*small, "data.max_tokens=80", "train.steps=40", "train.eval_every=5", "model.dropout=0"]


def test_the_model_folder_has_the_best_weights_and_says_from_which_step(overfitting, capsys):
    run = train(*overfitting)
    result, best = run.result(), min(run.metrics(), key=lambda row: row.get("val/bpb", 99))
    assert best["val/bpb"] < result.val_bpb - 0.05
    assert result.best_step == find_model(run.path).provenance["steps"] == best["step"]
    assert f"from step {best['step']}" in capsys.readouterr().out
    cli.main(["eval", str(run.path), "--json"])
    assert json.loads(capsys.readouterr().out)["bpb"] == pytest.approx(best["val/bpb"])
    assert lm.load(run.path).logits([5, 6]).equal(lm.load(run.checkpoint("best")).logits([5, 6]))

    before = RunFolder(shutil.copytree(run.path, run.path.with_name("before")))
    shutil.rmtree(run.model)
    main([f"run.resume={run.path}"])
    assert same_weights(run, before)
    assert run.result() == result

    shutil.rmtree(run.model)
    run.checkpoint("best").unlink()
    main([f"run.resume={run.path}"])
    assert "the last weights and not the best" in capsys.readouterr().err
    assert run.result().best_step == 40


def test_fine_tuning_that_never_beats_its_start_keeps_the_starting_weights(small, trained_run, capsys):
    settings = [word for word in small if not word.startswith(("model.", "tokenizer."))]
    run = train(*settings, f"train.init_from={trained_run.path}", "optim.lr=1")
    start, *later = (row["val/bpb"] for row in run.metrics() if "val/bpb" in row)
    assert start < min(later)
    assert same_weights(run, trained_run)
    assert (run.result().best_step, run.result().best_val_bpb) == (0, start)
    assert "has the starting weights" in capsys.readouterr().err


def test_the_interval_that_picks_the_best_makes_another_run(small):
    assert job_of(*small, "train.eval_every=1").id != job_of(*small, "train.eval_every=8").id
