"""Adapters on lm's own blocks."""

import shutil
import signal

import pytest
import torch
from helpers import as_soon_as, config_of, job_of, kill_job, random_ids, same_weights, train, weights_of

import lm
from lm.cli import main
from lm.storage.checkpoint import load_checkpoint


@pytest.fixture
def adapting(trained_run, chats, tmp_path, monkeypatch):
    """The chats bring new speakers, whose rows must train too."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained_run.model, "start")
    plain = "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled", "optim.warmup=2", "train.log_every=1"
    return ["train.init_from=start", chats, "train.lora=2", "train.steps=8", "train.eval_every=8", *plain]


def test_only_adapters_and_new_speakers_train(adapting, trained_run, in_step):
    with_gradients = set()

    def note(module):
        with_gradients.update(name for name, weight in module.named_parameters() if weight.grad is not None)

    in_step(3, note)
    run = train(*adapting)
    saved = load_checkpoint(run.checkpoint("last"))
    assert {f"model.{name}" for name in saved["model"]} == with_gradients
    assert all(".lora_" in name or name.endswith(".rows") for name in saved["model"])
    assert len(saved["optimizer"]["parts"][0]) == len(saved["model"])

    before, after = weights_of(trained_run), weights_of(run)
    assert before.keys() == after.keys()
    for name, old in before.items():
        if name.endswith(("embedding.weight", "table.weight")):
            assert torch.equal(after[name][: len(old)], old)
            assert len(after[name][len(old) :].unique(dim=0)) == 3
        else:
            rank = torch.linalg.matrix_rank(torch.atleast_2d(after[name] - old), atol=1e-6)
            assert rank == (2 if old.dim() == 2 else 0)
    assert run.result().best_step == 8
    assert run.result().parameters == sum(weight.numel() for weight in after.values())


@pytest.mark.parametrize("extra", ["optim=muon loss.sampled_tokens=64", "ideas.gated_attention=true ideas.counts=true"])
def test_a_stopped_run_resumes_exactly_and_its_checkpoint_opens(adapting, in_step, extra):
    arguments = *adapting, *extra.split()
    whole = train(*arguments, "run.name=whole")
    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(*arguments)
    resumed = train(f"run.resume={job_of(*arguments).folder.path}")
    assert same_weights(resumed, whole)
    assert resumed.result().val_bpb == whole.result().val_bpb
    ids = random_ids(12)
    assert torch.equal(lm.load(whole.checkpoint("best")).logits(ids), lm.load(whole.path).logits(ids))


def test_the_model_needs_no_start_and_a_checkpoint_needs_the_right_one(adapting, capsys):
    run = train(*adapting)
    shutil.copytree(run.model, "moved")
    shutil.rmtree("start")
    main(["eval", str(run.path), "--json"])
    assert f"{run.result().val_bpb:.5f}"[:-1] in capsys.readouterr().out
    assert lm.load("moved").generate("the", max_new_tokens=3, min_new_tokens=3)
    shutil.copytree("moved", "start")
    with pytest.raises(lm.UserError, match="no longer has the weights that they adapt"):
        lm.load(run.checkpoint("last"))
    shutil.copytree(run.checkpoint("last").parent, "copied")
    with pytest.raises(lm.UserError, match="holds only LoRA adapters, and lm needs their run"):
        lm.load("copied/last.ckpt")


def test_adapters_need_a_trained_model():
    with pytest.raises(lm.UserError, match=r"Name one with train\.init_from"):
        config_of("train.lora=4")


@pytest.mark.slow
def test_a_killed_run_ends_as_the_uninterrupted_one(adapting):
    arguments = *adapting, "train.save_every=2", "train.steps=60", "train.eval_every=60"
    whole, run = train(*arguments, "run.name=whole"), job_of(*arguments).folder
    with as_soon_as(run.checkpoint("last").exists, kill_job), pytest.raises(lm.UserError, match="SIGKILL"):
        lm.fit(*arguments)
    assert same_weights(train(*arguments), whole)
