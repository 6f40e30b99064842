import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.config.expand import expand
from lm.data.token_streams import STRETCH_TOKENS, even_stretches
from lm.launch.proxies import RealSweep, proxy_sets
from lm.launch.running.launchers import read_launcher
from lm.launch.scaling import fair_proxies

LARGE = "model.d_model=128", "model.n_layers=4", "model.context=64", "model.d_ple=32", "train.batch_size=8"


def plans(unbudgeted, *words):
    """The real one, and that of each fair proxy."""
    real = RealSweep(
        expand([*unbudgeted, *LARGE, "train.epochs=40", "optim.warmup=200", *words]), "", read_launcher([])
    )
    return real.plan, [real.plan_of(proxy, [0], real.asked.folder) for proxy in fair_proxies(real.plan)[::3]]


def text_per_parameter(plan):
    job = plan.arms[0]
    return len(plan.planner.corpus(job.config).train) / job.model_facts.parameters


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_a_proxy_keeps_the_regime_of_the_real_runs(unbudgeted, optimizer):
    real, proxies = plans(unbudgeted, "model.ple=false,true", f"optim={optimizer}")
    assert len(proxies) > 1

    def regime(plan):
        job, with_ple = plan.arms
        optim = job.config.optim
        adamw_lr = optim.lr * (optim.adamw_lr_ratio if optimizer == "muon" else 1)
        return {
            "passes": job.passes,
            "text": text_per_parameter(plan),
            "warm-up": optim.warmup / job.steps,
            "steps": job.steps,
            "AdamW's rate": adamw_lr * job.config.model.d_model,
            "forgetting": adamw_lr * optim.weight_decay,
            "PLE": with_ple.model_facts.parameters / job.model_facts.parameters,
        }

    for proxy in proxies:
        assert regime(proxy) == pytest.approx(regime(real), rel=0.2)
        ours, theirs = (plan.arms[0].config for plan in (proxy, real))
        assert ours.model.d_model < theirs.model.d_model
        assert (ours.optim.lr > theirs.optim.lr) == (optimizer == "adamw")
        assert proxy.planner.corpus(ours).val_fingerprint == real.planner.corpus(theirs).val_fingerprint


def test_a_proxy_of_one_pass_has_fewer_steps_and_its_weights_forget_as_much(unbudgeted):
    real, proxies = plans(
        unbudgeted, "model.ple=false,true", "train.epochs=1", "train.batch_size=1", "model.context=16"
    )
    assert proxies
    for job in (proxy.arms[0] for proxy in proxies):
        assert job.steps < real.arms[0].steps
        assert job.steps * job.config.optim.weight_decay == pytest.approx(
            real.arms[0].steps * real.arms[0].config.optim.weight_decay, rel=0.1
        )


def test_arms_that_differ_in_shape_stay_apart(unbudgeted):
    _, proxies = plans(unbudgeted, "model.n_layers=4,6")
    assert proxies
    assert all(len({job.config.model.n_layers for job in proxy.arms}) == 2 for proxy in proxies)


def test_a_short_run_has_no_fair_proxy(unbudgeted):
    assert not plans(unbudgeted, "model.ple=false,true", "train.epochs=0.5", "optim.warmup=2")[1]


def test_each_proxy_is_at_least_twice_the_one_before(unbudgeted):
    real, _ = plans(unbudgeted, "model.ple=false,true")
    sets = [[proxy.parameters for proxy in proxies] for proxies in proxy_sets(fair_proxies(real))]
    assert {len(sizes) for sizes in sets} == {2, 3}
    assert all(min(np.diff(np.log2(sizes))) >= 1 for sizes in sets)


@given(st.integers(1, 20_000), st.floats(0, 1))
def test_thinning_keeps_as_many_tokens_as_asked_from_all_over_the_text(length, share):
    count = max(1, round(share * length))
    kept = np.isin(np.arange(length), even_stretches(np.zeros(length), count))
    assert kept.sum() == count
    fair_share = np.arange(1, length + 1) * count / length
    assert abs(kept.cumsum() - fair_share).max() <= STRETCH_TOKENS + 1
