"""Verdicts on measures, with really trained runs."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import runs_in

import lm
from lm import cli

PLUGIN = """
import lm

WORDS = [f"{who} sees {what} 1." for who in ("the cat", "a dog", "my neighbour") for what in ("rain", "bread", "<url>")]

@lm.idea
def frozen(model):
    model.blocks.requires_grad_(False)

@lm.metric(better="higher")
def likelihood(m):
    rows = [m.plain_prompt(words) for words in WORDS]
    return [m.logits(row).log_softmax(-1)[range(len(row) - 1), row[1:]].mean() for row in rows]
"""
CALLBACK = """
from lightning.pytorch import Callback

class Logs(Callback):
    def on_validation_end(self, trainer, module):
        module.log("my/accuracy", 1 / float(trainer.callback_metrics["val/bpb"]))
"""
QUESTION = "optim.lr=1e-5,0.02", "seed=0,1,2", "plugins=mine.py", "ideas.frozen=true"
FOLDER = Path("runs/default")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return tmp_path_factory.mktemp("trained") / "runs"


@pytest.fixture
def sweep(small, trained):
    """Its runs were trained before the plug-in had its measure."""
    if not trained.exists():
        Path("mine.py").write_text(PLUGIN[: PLUGIN.index("@lm.metric")].replace("WORDS =", "#"))
        lm.sweep(*small, *QUESTION)
        shutil.copytree("runs", trained)
    shutil.copytree(trained, "runs", dirs_exist_ok=True)
    Path("mine.py").write_text(PLUGIN)
    return lambda *words: lm.sweep(*small, *QUESTION, *words)


def test_a_measure_is_added_and_edited_without_training(sweep, monkeypatch, capsys):
    monkeypatch.setattr("lm.launch.running.launchers.launch", lambda *_: pytest.fail("It trained."))
    results = sweep("ablation.score=likelihood")
    assert results.answer == "By likelihood (higher is better): optim.lr=0.02 helps."
    namespace = {}
    exec(PLUGIN.replace("@lm.", "#"), namespace)
    values = [np.mean(namespace["likelihood"](lm.load(run, plugins="mine.py"))) for run in results.runs.folder]
    by_rate = results.runs.assign(own=values).groupby("optim.lr").own
    [effect] = results.effects.itertuples()
    assert (effect.difference, effect.covers_text) == (pytest.approx(by_rate.mean().diff()[0.02]), True)
    assert results.winner == results.runs.folder[np.argmax(values)]
    with (FOLDER / "runs.csv").open() as file:
        assert [float(row["likelihood"]) for row in csv.DictReader(file)] == pytest.approx(values)
    assert sorted(lm.runs().likelihood) == pytest.approx(sorted(values))
    cli.main(["runs"])
    assert f"{values[0]:.4f}" in capsys.readouterr().out

    Path("mine.py").write_text(PLUGIN.replace("[m.logits", "[-m.logits"))
    stale = lm.report(FOLDER)
    assert stale.effects.verdict[0] == "cannot tell"
    assert "--plugin" in stale.warnings[0]
    edited = sweep("ablation.score=likelihood").effects
    assert (edited.verdict[0], edited.difference[0]) == ("hurts", pytest.approx(-effect.difference))
    assert lm.report(FOLDER, score="val_bpb").answer == "optim.lr=0.02 helps."


def test_a_report_runs_only_the_code_that_it_is_given(sweep, capsys):
    Path("size.txt").write_text("1")
    Path("other.py").write_text("import lm\n@lm.metric\ndef size(m, corpus): return int(open('size.txt').read())")
    with pytest.raises(lm.UserError, match="needs the idea frozen"):
        lm.report(FOLDER, score="size", plugins="other.py")
    for size in 1, 2:
        Path("size.txt").write_text(str(size))
        capsys.readouterr()
        cli.main(["report", str(FOLDER), "--score", "size", "--plugin", "other.py", "--plugin", "mine.py", "--json"])
        assert [arm["score"] for arm in json.loads(capsys.readouterr().out)["arms"]] == [size, size]
    for file in *Path().rglob("mine.py"), Path("other.py"):
        file.write_text("raise SystemExit('It ran.')")
    assert lm.report(FOLDER, score="likelihood").effects.verdict[0] == "helps"


def test_a_report_in_a_notebook_takes_up_an_edited_measure(small, monkeypatch):
    monkeypatch.setattr("lm.plugins.decorators._registers", [{}])

    @lm.metric
    def width(m):
        return 1

    lm.sweep(*small, "run.name=plain", "seed=0,1", "ablation.score=width")

    @lm.metric
    def width(m):  # noqa: F811
        return 2

    assert list(lm.report("runs/plain").runs.width) == [2, 2]


@pytest.mark.parametrize("body", ["None", "'good'", "[]", "[1, float('nan')]", "[[1, 2]]", "{'a': 1}", "1 / 0"])
def test_a_measure_that_fails_gets_one_message(sweep, body, capsys):
    Path("mine.py").write_text(f"{PLUGIN}\n@lm.metric\ndef broken(m): return {body}")
    with pytest.raises(lm.UserError, match=r"The measure broken.*(one finite number|ZeroDivisionError)"):
        lm.report(FOLDER, score="broken", plugins="mine.py")
    assert lm.report(FOLDER, score="likelihood", plugins="mine.py").effects.verdict[0] == "helps"
    assert capsys.readouterr().err.count("The measure broken") == 1


def test_a_mistyped_name_lists_the_measures_before_any_training(small, monkeypatch):
    monkeypatch.setattr("lm.inference.harness_tasks.import_extra", lambda *_: lm.load("no harness"))
    Path("mine.py").write_text(PLUGIN + CALLBACK)
    for name in "likelyhood", "my/acuracy":
        with pytest.raises(lm.UserError, match=rf"no measure '{name}'. These exist: .*likelihood.*val_bpb"):
            lm.sweep(*small, *QUESTION, "callbacks.logs._target_=mine.Logs", f"ablation.score={name}")
    assert not runs_in(FOLDER)


def test_a_callbacks_number_needs_its_direction(small):
    Path("logs.py").write_text(CALLBACK)
    words = *QUESTION[:2], "callbacks.logs._target_=logs.Logs", "ablation.score=my/accuracy", "train.eval_every=4"
    unsaid = lm.sweep(*small, *words)
    assert (unsaid.answer, unsaid.winner) == ("By my/accuracy: Cannot tell for optim.lr=0.02.", None)
    assert unsaid.effects.low[0] > 0
    assert "ablation.better" in unsaid.warnings[0]
    said = lm.sweep(*small, *words, "ablation.better=higher")
    assert (said.answer, said.warnings) == ("By my/accuracy (higher is better): optim.lr=0.02 helps.", [])
    assert list(said.runs["my/accuracy"]) == pytest.approx(list(1 / said.runs.val_bpb))
    best = lm.report(FOLDER, metric="best")
    assert best.arms.score[1] == pytest.approx((1 / said.runs.best_val_bpb[said.runs["optim.lr"] == 0.02]).mean())
    assert lm.report(FOLDER, score="val_bpb").answer == "optim.lr=0.02 helps."


def test_a_confirmation_keeps_the_measure(sweep, tmp_path_factory, monkeypatch):
    sweep("ablation.score=likelihood")
    original = Path.cwd()
    monkeypatch.chdir(shutil.copytree(original, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True))
    (original / "mine.py").write_text(PLUGIN.replace("[m.logits", "[-m.logits"))
    sweep("ablation.score=likelihood")
    confirmed = lm.sweep(f"experiment={FOLDER}/confirm.yaml")
    assert (confirmed.score, list(confirmed.effects.verdict)) == ("likelihood", ["helps"])


def test_an_edited_measure_gives_a_finished_confirmation_no_second_chance(small, capsys):
    Path("mine.py").write_text(PLUGIN)
    folder = lm.fit(*small, "data.fresh_part=0").folder.parent
    lm.report(folder, plugins="mine.py")
    [before] = lm.runs().likelihood
    Path("mine.py").write_text(PLUGIN.replace("[m.logits", "[-m.logits"))
    lm.report(folder, plugins="mine.py")
    assert list(lm.runs().likelihood) == [before]
    assert "A confirmation keeps" in capsys.readouterr().err
