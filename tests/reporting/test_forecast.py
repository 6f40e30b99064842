import json

import pytest
from reporting.conftest import Lab

import lm
from lm.errors import UserError
from lm.reporting.forecast import read_forecast
from lm.storage.folder import RunFolder, run_folders
from lm.storage.records import Measurement, Measures
from lm.storage.sweep_record import NextStep, PlannedProxy, ScalesRecord, Size

SIZES = 100_000, 200_000, 400_000
REAL = 3_200_000  # three more doublings


def size(parameters, passes):
    return Size(parameters, text_tokens=parameters // 4, passes=passes, steps=200, width=64, layers=2, flops=1e12)


def copies(folder, effects, arm="mine", passes=1, unscaled=(), axes=None):
    planned = [PlannedProxy(f"copy-{count}", 0.25, size(count, passes), list(unscaled)) for count in SIZES]
    for copy, effect in zip(planned, effects, strict=True):

        def score(at, _, effect=effect):
            return 2 if at["arm"] == "plain" else effect if isinstance(effect, str) else 2 + effect

        sets = {"plain": {}, arm: {"model.ple": True}}
        Lab(folder / copy.folder).sweep({"arm": ["plain", arm], **(axes or {})}, score, seeds=range(5), sets=sets)
    real = size(REAL, passes)
    ScalesRecord("python -m lm.train", "", 5, [*range(5)], real, planned, NextStep(20, 900_000)).write(folder)
    return folder


@pytest.mark.parametrize(
    ("effects", "verdict", "note"),
    [
        ([-0.02, -0.03, -0.04], "likely to help", "agree"),
        ([0.06, 0.055, 0.05], "likely to hurt", "agree"),
        ([-0.06, -0.04, -0.02], "cannot tell", "shrinks"),
        ([-0.02, -0.06, -0.03], "cannot tell", "shrinks"),
        ([0.03, -0.02, -0.05], "cannot tell", "different ways"),
        ([-0.03, -0.02, 0], "cannot tell", "too small"),
        (["diverged", -0.03, -0.04], "cannot tell", "diverged"),
    ],
)
def test_a_change_is_likely_only_where_the_copies_agree_and_do_not_fade(tmp_path, effects, verdict, note):
    results = lm.report(copies(tmp_path, effects))
    [row] = results.effects.itertuples()
    assert row.verdict == verdict
    assert note in row.note
    assert ("ablation.minutes=20" in results.answer) == (verdict == "cannot tell")
    scales = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))["scales"]
    assert [(scale["parameters"], scale["passes"], len(scale["effects"])) for scale in scales] == [
        (parameters, 1, 1) for parameters in SIZES
    ]


def test_repeated_text_gets_a_trend_and_no_call_in_any_output(tmp_path):
    results = lm.report(copies(tmp_path, [-0.02, -0.03, -0.04], passes=8))
    assert results.effects.verdict.tolist() == ["cannot tell"]
    assert "repeat their text" in results.answer
    assert "ablation.minutes=20" not in results.answer
    assert [copy.effects.difference[0] for copy in results.copies] == pytest.approx([-0.02, -0.03, -0.04], abs=0.002)
    files = [*tmp_path.glob("*.*"), *tmp_path.glob("report-*/*.svg")]
    assert {".json", ".md", ".html", ".svg"} <= {file.suffix for file in files}
    assert not any("likely to" in file.read_text(encoding="utf-8") for file in files)


@pytest.mark.parametrize("passes", [[1, 8], [8, 1]])
def test_only_the_levels_that_read_the_text_once_get_a_call(tmp_path, passes):
    copies(tmp_path, [-0.02, -0.03, -0.04], passes=passes[0], axes={"train.epochs": passes})
    forecast = read_forecast(tmp_path, by="train.epochs")
    assert {trend.largest.at: trend.outlook for trend in forecast.trends_by} == {1: "likely to help", 8: "cannot tell"}
    assert {trend.doubt for trend in forecast.trends} == {"repeated"}


def test_weights_get_no_call_since_they_can_repeat_a_source(tmp_path):
    for run in map(RunFolder, run_folders(copies(tmp_path, [-0.02, -0.03, -0.04], passes=0.5))):
        config = run.config()
        config["data"] |= {"path": ["small.txt", "large.txt"], "weights": [1, 1]}
        run.write_config(config)
    [effect] = lm.report(tmp_path).effects.itertuples()
    assert (effect.verdict, "data.weights" in effect.note) == ("cannot tell", True)


def test_an_arm_that_did_not_shrink_gets_no_call(tmp_path):
    [trend] = read_forecast(copies(tmp_path, [-0.02, -0.03, -0.04], unscaled=["mine"])).trends
    assert (trend.outlook, trend.doubt) == ("cannot tell", "unscaled")


def test_an_arms_name_stays_text(tmp_path):
    lm.report(copies(tmp_path, [-0.03] * 3, arm="<script>$x^$"))
    for name in "report.html", "report.md":
        assert "<script>" not in (tmp_path / name).read_text(encoding="utf-8")


def test_copies_are_not_taken_for_the_arms_of_one_sweep(tmp_path, lab):
    with pytest.raises(UserError, match="scaled-down copies"):
        lm.report(copies(tmp_path / "copies", [-0.03] * 3), lab.toggles())


def test_a_forecast_follows_the_direction_of_its_measure(tmp_path):
    for run in map(RunFolder, run_folders(copies(tmp_path, [-0.02, -0.03, -0.04]))):
        run.write(Measures({"gain": Measurement(-run.result().val_bpb, better="higher")}))
    [trend] = read_forecast(tmp_path, score="gain").trends
    assert (trend.outlook, trend.largest.estimate.difference) == ("likely to help", pytest.approx(0.04, abs=0.005))
