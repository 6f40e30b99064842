"""Going on from a trained model: what model=auto plans, mixing without training, and the untouched score."""

import json
import shutil

import pytest
import torch
from helpers import config_of, random_ids, runs_in, train, weights_of, write_documents

import lm
from lm.cli import main
from lm.config import auto
from lm.reporting import analyse
from lm.storage import metrics
from lm.train import main as train_command

QUIET = "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled"
GIB = 2**30


@pytest.fixture
def imported(trained_run, tmp_path, monkeypatch):
    """A trained model as if it had been published, with a context of 64."""
    monkeypatch.chdir(tmp_path)
    file = shutil.copytree(trained_run.model, tmp_path / "start") / "config.json"
    settings = json.loads(file.read_text()) | {"provenance": {"imported_from": "somewhere"}}
    settings["model"]["context"] = 64
    file.write_text(json.dumps(settings))
    return "train.init_from=start"


@pytest.fixture
def planned(imported, text_folder, monkeypatch):
    def plan(*words, parameters=135e6, size=2_000_000, memory=16 * GIB):
        monkeypatch.setattr(auto, "parameters_of", lambda start: parameters)
        monkeypatch.setattr(auto, "text_bytes", lambda data: size)
        monkeypatch.setattr(auto, "bytes_per_token", lambda start, data: 4)
        monkeypatch.setattr("lm.ops.devices.memory_limit", lambda on_cuda: memory)
        return config_of("model=auto", imported, f"data.path={text_folder}", "hardware.threads=2", *QUIET, *words)

    return plan


def method_of(config):
    return "mixing" if config.train.frozen else "lora" if config.train.lora else "full"


def starting_score(run):
    return metrics.score(run.metrics()[0])


def evaluated(capsys, *arguments):
    capsys.readouterr()
    main(["eval", *map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("budget", "machine", "method"),
    [
        ("train.minutes=3", {}, "lora"),
        ("train.minutes=0.1", {}, "mixing"),
        ("train.steps=2", {}, "lora"),
        ("train.minutes=3", {"memory": 1.5 * GIB}, "mixing"),
        ("train.minutes=3", {"parameters": 1e6}, "full"),
        ("train.epochs=1", {"size": 100_000_000}, "full"),
        ("train.epochs=1", {"size": 100_000_000, "memory": 3 * GIB}, "lora"),
    ],
)
def test_the_method_follows_the_text_the_time_and_the_memory(planned, budget, machine, method):
    config = planned(budget, **machine)
    assert method_of(config) == method
    assert set(config.ideas) == {"counts", "recent"}


def test_what_the_user_gives_stays(planned):
    assert method_of(planned("train.lora=null")) == "full"
    assert method_of(planned("train.frozen=true")) == "mixing"
    assert method_of(planned("train.minutes=0.1", "train.frozen=false")) == "lora"
    config = planned("train.lora=4", "ideas.counts=false", "model.context=32", "data.val_fraction=0.2", "optim.lr=0.5")
    assert (config.train.lora, config.model.context, config.data.val_fraction, config.optim.lr) == (4, 32, 0.2, 0.5)
    assert set(config.ideas) == {"recent"}


def test_a_large_model_is_scored_on_as_much_text_however_long_that_is(planned):
    held_out = [size * planned(size=size).data.val_fraction for size in (2_000_000, 50_000_000)]
    assert held_out == pytest.approx([30_000, 30_000], rel=0.05)
    assert planned(size=200_000).data.val_fraction is None
    assert planned(parameters=1e6).data.val_fraction is None


def test_mixing_alone_moves_no_weight_and_starts_at_the_untouched_score(imported, text_folder, trained_run, capsys):
    words = "model=auto", "train.frozen=true", "train.tokens=9000", "model.context=16"
    run = train(imported, f"data.path={text_folder}", *words, *QUIET)
    after = weights_of(run)
    assert all(torch.equal(weight, after[name]) for name, weight in weights_of(trained_run).items())
    assert run.result().steps == 1
    assert run.result().val_bpb < 0.99 * starting_score(run)
    assert evaluated(capsys, run.path)["bpb"] == pytest.approx(run.result().val_bpb)
    plain = train(imported, f"data.path={text_folder}", "train.steps=1", *QUIET)
    assert starting_score(run) == pytest.approx(starting_score(plain), rel=1e-6)


def test_attention_never_slides_in_a_published_model_or_its_descendants(imported, text_folder):
    words = f"data.path={text_folder}", "train.frozen=true", *QUIET
    parent = train(imported, *words, "model.context=8")
    child = train(f"train.init_from={parent.path}", *words, "model.memory=64")
    ids = random_ids(64)
    torch.testing.assert_close(lm.load(child.path).logits(ids), lm.load("start").logits(ids), atol=1e-4, rtol=0)
    with pytest.raises(lm.UserError, match=r"model\.memory=65 .* at most 64"):
        config_of(f"train.init_from={parent.path}", *words, "model.memory=65")


def test_eval_takes_any_context_that_the_model_has_learnt(imported, text_folder, trained_run, capsys):
    short = train(imported, f"data.path={text_folder}", "train.frozen=true", "model.context=8", *QUIET)

    def score(model, *flags):
        return evaluated(capsys, model, "--data", text_folder / "0.txt", "--include-seen", *flags)["bpb"]

    assert score("start", "--context", 16) == pytest.approx(score(trained_run.path))
    assert score(short.path, "--context", 64) == pytest.approx(score("start"), rel=1e-5)
    assert score(short.path) != pytest.approx(score("start"), rel=1e-3)
    with pytest.raises(SystemExit):
        score(trained_run.path, "--context", 17)
    assert "from 1 to 16" in capsys.readouterr().err


def test_the_starting_score_has_neither_new_ideas_nor_new_speakers(imported, text_folder, chats, tmp_path, capsys):
    (tmp_path / "val.txt").write_text("a dog sees bread 41.\nthe cat likes rain 7.")
    run = train(
        imported,
        f"data.path={text_folder}",
        "data.val_path=val.txt",
        "ideas.relu_squared=true",
        "train.steps=1",
        *QUIET,
    )
    assert starting_score(run) == pytest.approx(evaluated(capsys, "start", "--data", "val.txt")["bpb"])

    turns = [{"role": "user", "content": "a dog sees rain"}, {"role": "assistant", "content": "my neighbour"}]
    (tmp_path / "val.jsonl").write_text(json.dumps({"messages": turns}))
    run = train(imported, chats, "data.val_path=val.jsonl", "train.steps=2", *QUIET)
    assert starting_score(run) == pytest.approx(evaluated(capsys, "start", "--data", "val.jsonl")["bpb"])


def test_a_sweep_compares_the_starts_on_the_same_text(imported, tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "VALIDATION_FLOPS", 0)
    monkeypatch.setattr(auto, "FEWEST_VALIDATION_TOKENS", 400)
    (tmp_path / "text").mkdir()
    words = "model=auto", f"data.path={write_documents(tmp_path / 'text', 150)}", "train.flops=1e8", *QUIET
    train_command(["-m", "train.init_from=null,start", "seed=0,1", *words])
    runs = runs_in("runs/default")
    assert len(runs) == 4
    assert len({run.manifest().val_fingerprint for run in runs}) == 1
    assert all(run.config()["data"]["val_fraction"] < 0.05 for run in runs)
    [effect] = analyse(tmp_path / "runs/default").effects
    assert effect.estimate.difference < 0
