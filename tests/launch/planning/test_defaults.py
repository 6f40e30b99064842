"""What lm chooses where the user has not, and the sweeps that it refuses."""

import pytest
from helpers import job_of
from sentencepiece import SentencePieceTrainer

from lm.config.expand import expand
from lm.errors import UserError
from lm.launch.planning.plan import Plan


@pytest.fixture
def no_budget(small):
    return [word for word in small if not word.startswith(("train.steps", "optim.warmup"))]


def plan_of(*words):
    return Plan(expand(list(words)), "")


@pytest.mark.parametrize("preset", ["model=tiny", "model=swift"])
def test_without_a_budget_a_short_text_gets_four_passes(no_budget, preset, capsys):
    job = job_of(preset, *no_budget)
    assert job.tokens / job.tokens_per_pass == pytest.approx(4, abs=0.05)
    assert "stops after 4 passes" in capsys.readouterr().err
    assert job_of(preset, *no_budget, "train.steps=560").steps == 560


def test_a_rung_is_not_cut_to_four_passes(no_budget):
    baseline, rung = plan_of(*no_budget, "ablation.ladder=[2]").jobs
    assert rung.steps == 2 * baseline.steps


def test_a_warm_up_that_outlasts_the_run_is_shortened_or_named(no_budget, capsys):
    assert job_of(*no_budget, "train.steps=8").config.optim.warmup == 2
    assert "warms up for 2" in capsys.readouterr().err
    assert job_of(*no_budget, "train.steps=8", "optim.warmup=100").config.optim.warmup == 100
    assert "optim.warmup=100 is longer than the run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("model.d_ple=16,64", "model.d_ple=64 would train exactly the same runs as model.d_ple=16, since model.ple is"),
        ("model.ple_source=both,table seed=0,1 model.qk_norm=false,true", "since model.ple is false"),
        ("model/arch=gemma model.qk_norm=false,true", "always normalises"),
        ("optim=adamw optim.momentum=0.5,0.9", "not Muon"),
        ("optim.schedule=cosine optim.decay_fraction=0.2,0.8", "is cosine"),
        ("model.n_kv_heads=null,2", "exactly the same"),
        ("data.max_tokens=null,1000000", "exactly the same"),
        ("~train.steps train.tokens=65,66", "exactly the same"),
        ("ablation.arms.plain=[] ablation.arms.mixed=[model.ple_source=table]", "arm mixed .* model.ple is false"),
        ("ablation.arms.plain=[] ablation.arms.replaced=[model.d_model=64]", "The arm replaced would"),
        ("model=swift ablation.arms.plain=[] ablation.arms.has_it=[ideas.short_conv=true]", "The arm has_it would"),
    ],
)
def test_an_axis_that_changes_nothing_is_refused(small, words, message):
    with pytest.raises(UserError, match=message):
        plan_of(*small, *words.split())


@pytest.mark.parametrize("words", ["model.ple=false,true model.d_ple=4,8", "train.micro_batch_size=1,2"])
def test_an_axis_that_changes_something_somewhere_is_not(small, words):
    assert len({job.id for job in plan_of(*small, *words.split()).jobs}) > 1


def test_arms_keep_their_names_and_their_settings(small, tmp_path):
    names = ["off", "no", "1", "true", "null", "a/b"]
    arms = "".join(f"    {name}: {{optim.lr: {number + 1}e-3}}\n" for number, name in enumerate(names))
    (tmp_path / "named.yaml").write_text(f"ablation:\n  arms:\n{arms}")
    rates = {job.origin.arm_label: job.config.optim.lr for job in plan_of(*small, "experiment=named.yaml").jobs}
    assert rates == {name: (number + 1) / 1000 for number, name in enumerate(names)}


def test_a_tokenizer_that_loses_text_is_refused(small, text_folder):
    SentencePieceTrainer.train(
        input=text_folder / "0.txt", model_prefix="stock", vocab_size=42, hard_vocab_limit=False, minloglevel=2
    )
    words = [word for word in small if not word.startswith("tokenizer.")]
    with pytest.raises(UserError, match=r"stock\.model loses some of this text"):
        job_of(*words, "tokenizer.path=stock.model")
    with pytest.raises(UserError, match=r"tokenizer\.vocab_size does nothing"):
        job_of(*small, "tokenizer.path=stock.model")
