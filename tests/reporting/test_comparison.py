"""Two sweeps of one idea, at two budgets: one names it by its key, and the other as an arm."""

import json
import shutil

import pytest

import lm
from lm.cli import main
from lm.reporting import analyse

NOISE = "ideas.token_noise"
SETS = {"plain": {}, "noise": {NOISE: True}, "ple": {"model.ple": True}}


def two_sweeps(lab, **of_the_short):
    long = lab.sweep({NOISE: [False, True]}, lambda at, _: 2 - 0.05 * at[NOISE], extra=lambda _: {"command": "long"})
    lab.folder = long.with_name("short")
    extra = {"keys": {"train.steps": 20}, "command": "short"} | of_the_short
    scores = {"plain": 3.3, "noise": 3.34, "ple": 3.2}
    return long, lab.sweep({"arm": list(SETS)}, lambda at, _: scores[at["arm"]], sets=SETS, extra=lambda _: extra)


def test_a_change_is_matched_by_its_settings_and_each_sweep_keeps_its_effect(lab, tmp_path):
    folders = two_sweeps(lab, val_fingerprint="another")
    results = lm.report(*folders, out=tmp_path / "both")
    assert results.answer == f"{NOISE}=true: helps in sweep; hurts in short. The table has 1 more change."
    found = {(row.change, row.sweep): row.difference for row in results.effects.itertuples()}
    expected = {(f"{NOISE}=true", "sweep"): -0.05, (f"{NOISE}=true", "short"): 0.04, ("model.ple=true", "short"): -0.1}
    assert found == pytest.approx(expected, abs=0.003)
    assert "different texts" in results.warnings[0]
    assert "| train.steps | 200 | 20 |" in (tmp_path / "both/report.md").read_text()
    assert results.answer.partition(".")[0] in (tmp_path / "both/report.html").read_text()
    assert not [folder for folder in folders if (folder / "report.json").exists()]


@pytest.mark.parametrize("difference", [{"keys": {f"{NOISE}.rate": 0.5}}, {"definitions": {NOISE: "edited"}}])
def test_other_options_or_code_are_another_change(lab, difference):
    first = lab.sweep({NOISE: [False, True]}, lambda *_: 2)
    lab.folder = first.with_name("second")
    second = lab.sweep({NOISE: [False, True]}, lambda *_: 2, extra=lambda at: difference if at[NOISE] else {})
    results = lm.report([first, second])
    assert results.answer.startswith("No two of these sweeps make the same change")
    assert list(results.effects.change) == [f"{NOISE}=true (1)", f"{NOISE}=true (2)"]


def test_by_sets_the_effects_at_each_level_side_by_side(lab):
    axes = {NOISE: [False, True], "train.steps": [20, 200]}
    first = lab.sweep(axes, lambda at, _: 2 + at[NOISE] * (0.05 if at["train.steps"] == 20 else -0.05))
    lab.folder = first.with_name("second")
    effects = lm.report(first, lab.sweep(axes, lambda at, _: 2 + 0.05 * at[NOISE]), by="train.steps").effects
    assert list(effects[effects.change == f"{NOISE}=true at train.steps=200"].verdict) == ["helps", "hurts"]


def test_the_command_prints_json_and_names_the_folder_at_fault(lab, capsys):
    folders = two_sweeps(lab)
    main(["report", *map(str, folders), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert [sweep["effects"][0]["verdict"] for sweep in found["sweeps"]] == ["helps", "hurts"]
    with pytest.raises(lm.UserError, match=r"In .*sweep: --baseline noise is not a level"):
        lm.report(*folders, baseline="noise")
    with pytest.raises(lm.UserError, match="is given twice"):
        lm.report(folders[0], folders[0])


@pytest.mark.parametrize("layout", ["nested", "long last", "short last"])
def test_two_sweeps_in_one_folder_have_one_effect_for_one_idea(lab, tmp_path, layout):
    folders = two_sweeps(lab)
    for folder in reversed(folders) if layout == "long last" else folders:
        shutil.copytree(folder, tmp_path / "all" / (folder.name if layout == "nested" else ""), dirs_exist_ok=True)
    report = analyse(tmp_path / "all")
    noise, *others = sorted(report.effects, key=lambda effect: "noise" not in effect.name)
    assert noise.outcome == "depends"
    by_steps = {part.at: part.estimate.difference for part in noise.flips["train.steps"]}
    assert by_steps == pytest.approx({200: -0.05, 20: 0.04}, abs=0.003)
    assert sorted(map(list, map(report.changes, others))) in ([[], []], [[], ["model.ple"]])  # the budget, and PLE
