import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
from reporting.conftest import Lab
from scipy import stats

import lm
from benchmarks import backtest
from lm.errors import UserError
from lm.reporting import forecast
from lm.reporting.forecast import extrapolate, read_forecast
from lm.reporting.statistics.t_test import StandardDeviation, estimate
from lm.storage.folder import RunFolder, run_folders
from lm.storage.records import Measurement, Measures
from lm.storage.sweep_record import NextStep, PlannedProxy, ScalesRecord, Size

SIZES = 100_000, 200_000, 400_000
REAL = 1_600_000  # two more doublings
GROWING = [-0.02, -0.03, -0.04]


def proxies(folder, effects, arm="mine", passes=1, unscaled=(), axes=None, real=REAL, keeps_steps=True):
    def size(parameters):
        settings = {"model.context": parameters // 10_000}
        steps = 200 if keeps_steps else 200 * parameters // real
        return Size(parameters, parameters // 4, passes, steps, width=64, layers=2, flops=1e12, settings=settings)

    planned = [PlannedProxy(f"proxy-{count}", 0.25, size(count), list(unscaled)) for count in SIZES]
    for proxy, effect in zip(planned, effects, strict=True):

        def score(at, _, effect=effect):
            return 2 if at["arm"] == "plain" else effect if isinstance(effect, str) else 2 + effect

        sets = {"plain": {}, arm: {"model.ple": True}}
        Lab(folder / proxy.folder).sweep({"arm": ["plain", arm], **(axes or {})}, score, seeds=range(5), sets=sets)
    command = "python -m lm.train -m 'run.name=a b' ablation.minutes=5"
    ScalesRecord(command, "", 5, [*range(5)], size(real), planned, NextStep(20, 900_000)).write(folder)
    return folder


@pytest.mark.parametrize(
    ("effects", "expected", "verdict"),
    [
        (GROWING, -0.05, "likely to help"),
        ([0.06, 0.055, 0.05], 0.045, "likely to hurt"),
        ([-0.06, -0.045, -0.03], -0.015, "cannot tell"),
        ([-0.03, 0, 0.03], 0.06, "likely to hurt"),
        ([0, 0, 0], 0, "cannot tell"),
    ],
)
def test_the_forecast_continues_half_the_trend_and_is_a_call_where_its_interval_leaves_out_zero(
    tmp_path, effects, expected, verdict
):
    [row] = lm.report(proxies(tmp_path, effects)).effects.itertuples()
    assert (row.verdict, row.forecast) == (verdict, pytest.approx(expected, abs=0.003))
    assert row.low < expected < row.high
    page = (tmp_path / "report.md").read_text(encoding="utf-8")
    assert ("ablation.minutes=20" in page) == (verdict == "cannot tell")
    assert "python -m lm.train -m 'run.name=a b' seed=0,1,2,3,4 ablation.minutes=null" in page
    assert "model.context" in page
    assert forecast.BACKTESTS["one pass"] in page
    scales = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["scales"]
    assert [(scale["parameters"], len(scale["effects"])) for scale in scales] == [(size, 1) for size in SIZES]


def test_repeated_text_needs_a_larger_effect_for_a_call(tmp_path):
    for name, effects, verdict in ("small", GROWING, "cannot tell"), ("large", [-0.1] * 3, "likely to help"):
        results = lm.report(proxies(tmp_path / name, effects, passes=8))
        assert results.effects.verdict.tolist() == [verdict]
        assert forecast.BACKTESTS["8 passes"] in results.warnings[0]


def test_the_forecast_is_halfway_to_scipys_line_and_each_error_widens_its_interval():
    def half_width(noise=0.001, text=0.0, real=REAL, passes=1):
        of_text = StandardDeviation(text, 19)
        found = [estimate([mean - noise, mean, mean + noise], text_error=of_text) for mean in (0.01, 0.04, 0.05)]
        expected, low, high = extrapolate(found, SIZES, real, passes)
        line = stats.linregress(*np.repeat([np.log(SIZES), [0.01, 0.04, 0.05]], [1, 2, 4], axis=1))  # weighted by size
        assert expected == pytest.approx((0.05 + line.intercept + line.slope * math.log(real)) / 2)
        assert expected - low == pytest.approx(high - expected)
        return high - expected

    assert 0 < half_width(noise=0) < half_width() < min(half_width(0.01), half_width(text=0.01), half_width(real=10**7))
    assert half_width() < half_width(passes=8)


def simulate(truths, real_size, noise, rng, trials=200):
    """The low and the high end of each forecast, from three seeds."""
    sweeps = ([estimate(rng.normal(truth, noise, 3).tolist()) for truth in truths] for _ in range(trials))
    return np.array([extrapolate(found, SIZES[-len(truths) :], real_size, 1)[1:] for found in sweeps]).T


@pytest.mark.parametrize(("count", "times_larger"), [(2, 2.5), (2, 4), (3, 3), (3, 4), (3, 16)])
def test_an_effect_that_reverses_at_half_the_real_size_is_seldom_called_helpful(count, times_larger):
    rng = np.random.default_rng(0)
    real_size = times_larger * SIZES[-1]
    for slope, noise in itertools.product([0.001, 0.004, 0.016], [0.002, 0.02]):
        lows, highs = simulate(slope * np.log2(2 * np.array(SIZES[-count:]) / real_size), real_size, noise, rng)
        assert np.mean(highs < 0) <= 0.05
        assert np.mean((lows <= slope) & (slope <= highs)) >= 0.9


def test_the_limits_and_the_record_are_those_of_the_backtest():
    cases = backtest.read_cases().values()
    for kind, passes in ("one pass", 1), ("8 passes", 8):
        counts = sum((backtest.score(case) for case in cases if case["passes"] == passes), Counter())
        assert forecast.BACKTESTS[kind] == backtest.SUMMARY.format_map(counts)
    assert max(case["share_of_flops"] for case in cases) <= 1 / 8
    assert math.ceil(max(case["parameters"] / case["proxy_parameters"][-1] for case in cases)) == (
        forecast.MOST_TIMES_LARGER
    )


@pytest.mark.parametrize(
    ("how", "settings", "note"),
    [
        ({"real": 16 * SIZES[-1]}, {}, "times the size of the largest proxy"),
        ({"passes": 16}, {}, "up to 8 passes"),
        ({"passes": 8, "keeps_steps": False}, {}, "fewer steps"),
        ({}, {"data": {"path": ["small.txt", "large.txt"], "weights": [1, 1]}}, "data.weights"),
        ({}, {"optim": {"name": "adamw"}}, "optim=muon"),
    ],
)
def test_beyond_the_backtest_there_is_a_trend_and_no_call_in_any_output(tmp_path, how, settings, note):
    for run in map(RunFolder, run_folders(proxies(tmp_path, GROWING, **how))):
        config = run.config()
        run.write_config(config | {section: config[section] | keys for section, keys in settings.items()})
    results = lm.report(tmp_path)
    [effect] = results.effects.itertuples()
    assert (effect.verdict, effect.forecast < -0.04) == ("cannot tell", True)
    assert note in results.answer
    assert ("ablation.minutes=20" in (tmp_path / "report.md").read_text(encoding="utf-8")) == ("real" in how)
    assert [proxy.effects.difference[0] for proxy in results.copies] == pytest.approx(GROWING, abs=0.002)
    files = [*tmp_path.glob("*.*"), *tmp_path.glob("report-*/*.svg")]
    assert {".json", ".md", ".html"} <= {file.suffix for file in files}
    assert not any("likely to" in file.read_text(encoding="utf-8") for file in files)


def test_proxies_of_one_pass_with_fewer_steps_still_get_a_call(tmp_path):
    assert read_forecast(proxies(tmp_path, GROWING, keeps_steps=False)).trends[0].verdict == "likely to help"


@pytest.mark.parametrize("passes", [[1, 16], [16, 1]])
def test_only_the_levels_within_the_backtests_passes_get_a_call(tmp_path, passes):
    proxies(tmp_path, GROWING, passes=passes[0], axes={"train.epochs": passes})
    found = read_forecast(tmp_path, by="train.epochs")
    assert {trend.largest.at: trend.verdict for trend in found.trends_by} == {1: "likely to help", 16: "cannot tell"}
    assert {trend.verdict for trend in found.trends} == {"cannot tell"}


@pytest.mark.parametrize(
    ("effects", "unscaled", "note"),
    [(GROWING, ["mine"], "did not shrink"), (["diverged", -0.03, -0.04], [], "diverged")],
)
def test_an_arm_that_did_not_shrink_or_lost_its_runs_gets_no_forecast(tmp_path, effects, unscaled, note):
    results = lm.report(proxies(tmp_path, effects, unscaled=unscaled))
    assert (results.effects.verdict[0], results.effects.forecast[0]) == ("cannot tell", None)
    assert note in results.answer


@pytest.mark.parametrize(("passes", "share", "is_said"), [(8, 0.4, True), (8, 0.8, False), (1, 0.4, False)])
def test_bad_overfitting_is_said_first(tmp_path, passes, share, is_said):
    for run in map(RunFolder, run_folders(proxies(tmp_path, GROWING, passes=passes))):
        rows = [row | {"train/loss": share * run.result().val_loss} for row in run.metrics()]
        (run.path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    assert lm.report(tmp_path).answer.startswith("The real runs are set to overfit badly") == is_said


def test_an_arms_name_stays_text(tmp_path):
    lm.report(proxies(tmp_path, [-0.03] * 3, arm="<script>$x^$"))
    for name in "report.html", "report.md":
        assert "<script>" not in (tmp_path / name).read_text(encoding="utf-8")


def test_proxies_are_not_taken_for_the_arms_of_one_sweep(tmp_path, lab):
    with pytest.raises(UserError, match="proxy runs"):
        lm.report(proxies(tmp_path / "proxies", [-0.03] * 3), lab.toggles())


def test_another_measure_gets_the_proxies_effects_and_no_forecast(tmp_path):
    for run in map(RunFolder, run_folders(proxies(tmp_path, GROWING))):
        run.write(Measures({"gain": Measurement(-run.result().val_bpb, better="higher")}))
    [trend] = read_forecast(tmp_path, score="gain").trends
    assert (trend.verdict, trend.forecast, trend.largest.verdict) == ("cannot tell", None, "helps")
