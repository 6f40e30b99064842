import math

import pytest
import yaml
from helpers import config_of, job_of, train

from lm.config.expand import expand
from lm.errors import UserError
from lm.launch.planning.plan import Plan
from lm.train import main

DROPOUT = "model.dropout=${by_passes:0@1,0.2@4}"


@pytest.mark.parametrize(("passes", "dropout"), [(0.3, 0), (2, 0.1), (4, 0.2), (50, 0.2)])
def test_the_value_follows_the_logarithm_of_the_passes(small, passes, dropout):
    assert job_of(*small, DROPOUT, "~train.steps", f"train.epochs={passes}").config.model.dropout == pytest.approx(
        dropout, abs=0.002
    )


def test_any_budget_is_turned_into_passes_and_each_rung_gets_its_own(small):
    plan = Plan(expand([*small, DROPOUT, "~train.steps", "train.flops=2e9", "ablation.ladder=[0.5,1,2]"]), "")
    for job in plan.jobs:
        doublings = min(2, max(0, math.log2(job.tokens / job.tokens_per_pass)))
        assert job.config.model.dropout == pytest.approx(0.1 * doublings, abs=0.005)
    assert len({job.config.model.dropout for job in plan.jobs}) == 3
    heading, settings = plan.fits[0].splitlines()
    assert f"to {plan.arms[0].passes:.2f} passes" in heading
    assert settings == f"  model.dropout={plan.arms[0].config.model.dropout:g}"


def test_a_run_is_the_same_as_one_with_the_values_typed(small):
    rule = "ideas.softcap.cap=${by_passes:10@0.0001,20@0.001}"
    run = train(*small, rule)
    assert run.config()["ideas"]["softcap"]["cap"] == 20
    assert job_of(*small, "ideas.softcap.cap=20").id == run.manifest().id
    assert job_of(*small, rule, "ideas.softcap=false").config.ideas == {}


def test_the_printed_config_keeps_the_rule(capsys):
    main([DROPOUT, "--cfg", "job"])
    assert f"model.dropout={yaml.safe_load(capsys.readouterr().out)['model']['dropout']}" == DROPOUT


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.dropout=${by_passes:0@4,0.2@1}"], "passes rising"),
        (["model.dropout=${by_passes:0.1}"], "VALUE@PASSES"),
        (["model.dropout=${by_passes:0@0,0.1@1}"], "passes rising"),
        (["model.dropout=${by_passes:0@1,2@4}"], "below 1"),
        (["model.n_layers=${by_passes:2@1,4@4}"], "cannot have a by_passes rule"),
        (["optim.lr=${by_passes:0.02@1,0.01@4}"], "cannot have a by_passes rule"),
        ([f"{DROPOUT},0"], "cannot be a level"),
        ([DROPOUT, "model.attn_dropout=${model.dropout}"], "refers to model.dropout"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(words, message):
    with pytest.raises(UserError, match=message):
        config_of(*words)


@pytest.mark.parametrize("preset", ["swift", "swift_gpu"])
def test_swift_holds_back_only_on_repeated_text(small, preset):
    def held_back(passes):
        config = job_of(*small, f"model={preset}", "~train.steps", f"train.epochs={passes}").config
        return config.model.dropout, config.ideas["bigram_rows"]["dropout"], config.optim.weight_decay

    once, often = held_back(0.9), held_back(8)
    assert once[:2] == (0, 0)
    assert all(before < after for before, after in zip(once, often, strict=True))
