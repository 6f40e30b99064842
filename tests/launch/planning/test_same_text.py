"""Arms with different tokenizers read the same text, and where they did not, there is no verdict."""

import pytest
from helpers import runs_in
from reporting.conftest import Lab

import lm
from lm.config.expand import expand
from lm.launch.planning.plan import Plan
from lm.launch.proxies import RealSweep
from lm.launch.running.launchers import read_launcher
from lm.reporting import analyse

TOKENIZERS = "tokenizer.type=bpe,char"


@pytest.fixture
def plan_of(small):
    return lambda *words: Plan(expand([*(word for word in small if not word.startswith("train.steps")), *words]), "")


def bytes_of(plan, job):
    """Of its training text, and that it reads in all."""
    corpus = plan.planner.corpus(job.config)
    size = len(corpus.tokenizer.decode(corpus.train).encode())
    return size, size * job.tokens / len(corpus.train)


@pytest.mark.parametrize(
    "words",
    [
        f"{TOKENIZERS} train.steps=40",
        f"{TOKENIZERS} train.tokens=3000",
        f"{TOKENIZERS} train.tokens_per_parameter=0.1",
        f"{TOKENIZERS} train.epochs=2 data.max_tokens=1000",
        f"{TOKENIZERS} train.steps=40 data.max_tokens=1000",
        f"{TOKENIZERS} model.ple=false,true train.steps=40",
        "tokenizer.type=char,bpe",
        "tokenizer.vocab_size=310,340 train.steps=40",
        "tokenizer.vocab_size=310,340 tokenizer.type=bpe,char train.steps=40",
        "ablation.arms.a=[] ablation.arms.b=[model.ple=true] ablation.arms.c=[tokenizer.type=char] train.steps=40",
        "model.context=4,8 train.batch_size=1,2",
    ],
)
def test_every_arm_gets_the_baselines_text(plan_of, words):
    plan = plan_of(*words.split())
    baseline, *others = plan.jobs
    for job in others:
        assert bytes_of(plan, job) == pytest.approx(bytes_of(plan, baseline), rel=0.04)
    assert baseline.steps == 40 or "train.steps=40" not in words


def test_a_budget_that_was_meant_to_differ_stays(plan_of):
    one, other = plan_of(TOKENIZERS, "train.flops=1e9").jobs
    assert one.flops == pytest.approx(other.flops, rel=0.02)
    assert [job.steps for job in plan_of("train.batch_size=2,4", "train.steps=40").jobs] == [40, 40]
    plan = plan_of(TOKENIZERS, "train.steps=20,40")
    read = [bytes_of(plan, job)[1] for job in plan.jobs]
    assert [size / read[0] for size in read] == pytest.approx([1, 2, 1, 2], rel=0.04)


def test_rungs_and_later_seeds_get_it_too(plan_of):
    plan = plan_of(TOKENIZERS, "model.ple=false,true", "ablation.by=tokenizer.type", "ablation.ladder=[2]", "seed=auto")
    plan.add_seeds([job.origin.arm for job in plan.arms], [7])
    read = [bytes_of(plan, job)[1] / (job.origin.variant.budget_multiple or 1) for job in plan.jobs]
    assert read == pytest.approx([read[0]] * 24, rel=0.04)


def test_scaled_down_copies_get_it_too(plan_of):
    words = TOKENIZERS, "model.d_model=128", "train.batch_size=1", "train.steps=4000"
    real = RealSweep(plan_of(*words).sweep, "", read_launcher([]))
    plan = real.plan_of(real.proxies[0], [0], real.asked.folder)
    one, other = (bytes_of(plan, job) for job in plan.jobs)
    assert other == pytest.approx(one, rel=0.04)


def test_a_real_sweep_reads_the_same_and_its_report_knows(small):
    results = lm.sweep(*small, TOKENIZERS, "train.steps=20")
    one, other = (run.result() for run in runs_in("runs/default"))
    assert one.passes == pytest.approx(other.passes, rel=0.02)
    assert (one.steps, other.steps > 30) == (20, True)
    assert not [warning for warning in results.warnings if "tokens" in warning or "together" in warning]
    assert not analyse(results.folder).effects[0].flaw


@pytest.mark.parametrize(
    ("keys", "bytes_per_token", "verdict"),
    [
        ({}, 1.2, "cannot tell"),
        ({}, 3.95, "hurts"),
        ({"train.steps": None, "train.flops": 1e9}, 1.2, "hurts"),
        ({"train.steps": None, "train.epochs": 2}, 1.2, "hurts"),
        ({"train.steps": None, "train.epochs": 2, "data.max_tokens": 999}, 1.2, "cannot tell"),
    ],
)
def test_stored_arms_that_read_unequal_text_get_no_verdict(tmp_path, keys, bytes_per_token, verdict):
    def extra(at):
        name = at["tokenizer.type"]
        loss = 0.693 * (2 * 4 if name == "bpe" else 2.2 * bytes_per_token)
        return {"keys": keys, "tokenizer_fingerprint": name, "result": {"val_loss": loss}}

    axes = {"tokenizer.type": ["bpe", "char"]}
    folder = Lab(tmp_path).sweep(axes, lambda at, _: 2 if at["tokenizer.type"] == "bpe" else 2.2, extra=extra)
    [effect] = analyse(folder).effects
    assert effect.verdict == verdict
    assert ("another amount of text" in effect.note) == (verdict == "cannot tell")
