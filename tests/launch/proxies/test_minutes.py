import json
import re
import shlex
from pathlib import Path

import pytest
from helpers import runs_in
from wandb_files import read_offline_runs

import lm
from lm.cli import main as command
from lm.launch.proxies import Chooser
from lm.train import main

REAL = "model.d_model=72", "model.d_ff=192", "train.batch_size=1", "train.epochs=2", "train.log_every=100", "run.jobs=1"
REAL += "optim=adamw", "data.max_tokens=1600", "hardware.precision=fp32"
ASKED = "-m", "model.dropout=0,0.6", "seed=0,1"


def report(name="default"):
    return json.loads(Path("runs", name, "report.json").read_text(encoding="utf-8"))


@pytest.mark.real("figures")
@pytest.mark.integration
def test_a_sweep_for_a_gpu_is_answered_from_proxies_here(small, unbudgeted, capsys):
    words = *unbudgeted, *REAL, *ASKED, "hardware=gpu", "ablation.minutes=30"
    main([*words, "wandb.mode=offline"])
    said = capsys.readouterr()
    assert "This is a forecast" in said.out
    assert "lm will not say whether a change helps" in said.err
    answer = report()
    [effect] = answer["effects"]
    assert effect["low"] < effect["forecast"] < effect["high"]
    assert "fewer steps than the real runs" in effect["note"]
    real = answer["real"]
    assert len(answer["scales"]) == 2
    for scale in answer["scales"]:
        runs = runs_in(Path("runs/default", scale["folder"]))
        assert [run.result().parameters for run in runs] == [scale["parameters"]] * 4
        for run in runs:
            variant = run.manifest().variant
            assert (variant.role, variant.overrides["model.d_model"]) == ("proxy", run.config()["model"]["d_model"])
        for name in "passes", "steps":
            assert getattr(runs[0].result(), name) == pytest.approx(scale[name], rel=0.05)
        assert sum(run.result().flops for run in runs) == pytest.approx(scale["flops"], rel=0.05)
        assert scale["passes"] == pytest.approx(2, rel=0.05)
        assert scale["text_tokens"] / scale["parameters"] == pytest.approx(
            real["text_tokens"] / real["parameters"], 0.01
        )
        assert (
            scale["effects"][0]["difference"] == lm.report(Path("runs/default", scale["folder"])).effects.difference[0]
        )
    assert Path("runs/default/report-figures/scales.svg").exists()
    assert len(read_offline_runs(Path("runs/default/wandb"))) == 1

    before = {file: file.stat().st_mtime_ns for file in Path("runs").rglob("result.json")}
    again = lm.sweep(*words)
    assert {file: file.stat().st_mtime_ns for file in Path("runs").rglob("result.json")} == before
    assert again.answer == answer["answer"] == lm.report("runs/default").answer
    assert again.effects.verdict.tolist() == [answer["effects"][0]["verdict"]]
    capsys.readouterr()
    command(["report", "runs/default", "--json"])
    assert json.loads(capsys.readouterr().out) == answer

    [real_sweep] = re.findall(r"python -m lm.train (.*ablation.minutes=null)", said.out)
    main([*shlex.split(real_sweep), "run.dry=true"])
    assert "runs/default-real" in capsys.readouterr().out


def test_a_sweep_that_fits_is_just_run(small):
    main([*small, *ASKED, "ablation.minutes=30"])
    assert "scales" not in report()
    assert [run.result().steps for run in runs_in("runs/default")] == [8] * 4


def test_proxies_that_fitted_are_not_refused_once_planning_has_used_up_the_slack(unbudgeted, monkeypatch, capsys):
    choose = Chooser.choose_proxies

    def choose_slowly(chooser, folder):
        chosen = choose(chooser, folder)
        chooser.began -= 60 * chooser.minutes
        return chosen

    monkeypatch.setattr(Chooser, "choose_proxies", choose_slowly)
    main([*unbudgeted, *REAL, *ASKED, "hardware=gpu", "run.dry=true", "ablation.minutes=30"])
    assert "lm trains proxy runs" in capsys.readouterr().out


def test_too_little_time_is_refused_with_the_least_that_would_do(unbudgeted, capsys):
    words = *unbudgeted, *REAL, *ASKED, "hardware=gpu", "run.dry=true"
    with pytest.raises(SystemExit, match="1"):
        main([*words, "ablation.minutes=0.01"])
    said = capsys.readouterr()
    assert "lm trains proxy runs of 2 sizes" in said.out  # The plan is shown all the same.
    [least] = re.findall(r"Set (ablation.minutes=\d+) or more", said.err)
    main([*words, least])
    assert "lm trains proxy runs" in capsys.readouterr().out
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*ASKED, "ablation.minutes=0"], "above 0"),
        (
            [*ASKED, "ablation.minutes=5", "hardware=gpu", "train.steps=8"],
            "too small to be scaled down",
        ),
        ([*ASKED, *REAL, "ablation.minutes=5", "hardware=gpu", "seed=0"], "One seed"),
    ],
)
def test_what_proxies_cannot_answer_is_refused(unbudgeted, capsys, words, message):
    with pytest.raises(SystemExit, match="1"):
        main([*unbudgeted, *words])
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
