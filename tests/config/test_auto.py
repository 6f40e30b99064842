"""model=auto: what it chooses, what the user can overrule, and a real run."""

import itertools
import json

import pytest
from helpers import config_of, job_of, runs_in, train

import lm
from lm.config import auto
from lm.config.expand import expand
from lm.model.config import ModelConfig
from lm.train import main

ON_TWO_CORES = "model=auto", "hardware=cpu", "hardware.threads=2"


@pytest.fixture
def planned(monkeypatch):
    def plan(size, *words):
        monkeypatch.setattr(auto, "text_bytes", lambda data: size)
        return config_of(*ON_TWO_CORES, *words)

    return plan


def size_of(config):
    return config.model.n_layers * config.model.d_model**2, config.model.members


@pytest.mark.parametrize("size", [3_000, 1_000_000, 30_000_000])
@pytest.mark.parametrize("budget", ["train.minutes={}", "train.flops={}e12", "train.steps={}000", "train.epochs={}"])
def test_a_larger_budget_never_buys_a_smaller_model(planned, size, budget):
    sizes = [size_of(planned(size, budget.format(amount))) for amount in (1, 8, 480)]
    assert all(smaller <= larger for smaller, larger in itertools.pairwise(sizes))
    assert sizes[0] < sizes[-1] or size == 3_000


def test_repeated_text_loses_the_tables_and_a_gpu_gets_more(planned):
    assert set(planned(30_000_000).ideas) == {"counts", "recent", "bigram_rows", "untied_head"}
    assert set(planned(1_000_000).ideas) == {"counts", "recent"}
    on_a_gpu = planned(30_000_000, "hardware=gpu")
    assert size_of(on_a_gpu) > size_of(planned(30_000_000))
    assert on_a_gpu.loss.sampled_tokens is None


def test_each_choice_can_be_overruled_and_the_rest_follows(planned, capsys):
    config = planned(30_000_000, "model.d_model=200", "ideas.bigram_rows=false", "tokenizer.vocab_size=500")
    assert (config.model.d_model, config.model.d_ff, config.tokenizer.vocab_size) == (200, 400, 500)
    assert "bigram_rows" not in config.ideas
    assert planned(30_000_000, "model.arch=gpt2").model.memory is None
    assert planned(100_000, "hardware.devices=16").train.batch_size == 16
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("budget", ["train.minutes=2", "train.steps=100"])
@pytest.mark.parametrize("size", [3_000, 30_000_000])
def test_what_it_chooses_fits_the_devices_and_the_heads_that_were_set(planned, size, budget):
    assert planned(size, budget, "hardware.devices=3").train.batch_size % 3 == 0
    assert planned(size, budget, "hardware.devices=5", "hardware.nodes=3").train.batch_size % 15 == 0
    assert planned(size, budget, "model.n_heads=5").model.d_model % 10 == 0
    assert planned(size, budget, "model.n_kv_heads=3").model.n_heads % 3 == 0
    with pytest.raises(lm.UserError, match=r"train\.batch_size=4"):
        planned(size, budget, "hardware.devices=3", "train.batch_size=4")


def test_on_several_devices_the_default_budget_needs_no_timing(planned):
    train = planned(1_000_000, "hardware.devices=3").train
    assert (train.minutes, train.flops) == (None, pytest.approx(2e13, rel=0.5))


def test_the_choice_follows_the_text_and_not_how_it_was_saved(tmp_path):
    text = "A line of text that is long enough to count. " * 1000
    (tmp_path / "plain.txt").write_text(text, encoding="utf-8")
    (tmp_path / "wide.jsonl").write_text(json.dumps({"text": text, "notes": "x" * 500_000}), encoding="utf-8")
    one, other = (config_of(*ON_TWO_CORES, f"data.path={tmp_path / name}") for name in ("plain.txt", "wide.jsonl"))
    assert (one.model, one.tokenizer, one.optim) == (other.model, other.tokenizer, other.optim)


def test_it_stops_when_more_would_not_help_but_keeps_to_passes_that_were_asked_for(text_folder, capsys):
    words = *ON_TWO_CORES, f"data.path={text_folder}"
    assert job_of(*words, "train.flops=1e15").passes == pytest.approx(auto.MOST_PASSES, abs=0.5)
    assert "Only more text would give a better one" in "".join(capsys.readouterr())
    assert job_of(*words, "train.epochs=50").passes == pytest.approx(50, abs=0.5)


def test_the_printed_keys_give_the_same_run_and_a_repeat_finds_it(text_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("lm.training.measuring.LAP_SECONDS", 0.01)
    words = ["model=auto", f"data.path={text_folder}", "train.minutes=0.005", "wandb.mode=disabled"]
    main(words)
    [run] = runs_in("runs/default")
    keys = capsys.readouterr().out.partition("You can override any of them:\n")[2].splitlines()[0].split()
    assert len(keys) > 10
    assert config_of(*words, *keys).model == ModelConfig(**run.config()["model"])
    main(words)
    assert "already finished" in capsys.readouterr().out
    assert expand(["run.root=new"], run.path).specs[0].config.train.steps == run.result().steps
    assert expand(["model.ple=false,true"], run.path).specs[0].config.train.minutes == 0.005
    later = config_of(*words, f"train.init_from={run.path}")
    assert (later.model.d_model, later.model.memory) == (run.config()["model"]["d_model"], 2048)
    assert (later.ideas, later.optim.name, later.train.lora) == (run.config()["ideas"], "adamw", None)
    assert train(*words, f"train.init_from={run.path}").result().scores().best <= run.result().scores().best
