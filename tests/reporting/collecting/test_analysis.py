"""From run folders to factors, arms and verdicts."""

import random
import shutil
from dataclasses import replace

import pytest

from lm.errors import UserError
from lm.reporting import analyse
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.tables import tables
from lm.storage.folder import RunFolder
from lm.storage.records import Failure

PLE = {"model.ple": [False, True]}
SIZES = {"tiny": {"model.n_layers": 2, "model.d_model": 128}, "micro": {"model.n_layers": 6, "model.d_model": 256}}
ARMS = {"off": {}, "ple": {"model.ple": True}, "wide": {"model.d_ff": 1024}}


def ple_helps(at, seed):
    return 2 - 0.05 * at["model.ple"]


def verdicts(report):
    return {effect.name: effect.verdict for effect in report.effects}


def left_out(report):
    return sorted((fate.status, fate.seed) for fate in report.statuses if fate.status != "finished")


def warnings(report):
    return "\n".join(cautions(report))


@pytest.mark.parametrize("record", [True, False])
def test_a_grid_gives_back_what_was_planted(lab, record):
    report = analyse(lab.toggles(record=record))
    expected = {"model.ple=true": "helps", "model.qk_norm=true": "cannot tell", "model.dropout=0.1": "hurts"}
    assert verdicts(report) == expected
    differences = {effect.factor: effect.estimate.difference for effect in report.effects}
    assert differences == pytest.approx({"model.ple": -0.027, "model.qk_norm": 0, "model.dropout": 0.021}, abs=0.002)
    assert (len(report.arms), len(report.interactions), warnings(report)) == (8, 3, "")
    assert (report.winner.run.config["model.ple"], report.winner.run.config["model.dropout"]) == (True, 0)


@pytest.mark.parametrize(("record", "baseline"), [(True, True), (False, False)])
def test_the_baseline_is_the_first_level_listed_or_else_off(lab, record, baseline):
    assert analyse(lab.sweep({"model.ple": [True, False]}, ple_helps, record=record)).effects[0].baseline is baseline


def test_runs_that_overfit_are_flagged(lab):
    run = RunFolder(min(lab.sweep(PLE, ple_helps).glob("run*")))
    run.write(replace(run.result(), best_val_bpb=1.5))
    assert "1 run scored better earlier" in warnings(analyse(lab.folder))


def test_another_baseline_can_be_chosen(lab):
    def score(at, seed):
        return {"off": 2, "ple": 1.95, "wide": 1.98}[at["arm"]] + at["model.dropout"]

    folder = lab.sweep({"arm": list(ARMS), "model.dropout": [0, 0.1]}, score, sets=ARMS)
    report = analyse(folder, baselines=["wide", "model.dropout=0.1"])
    differences = {effect.name: effect.estimate.difference for effect in report.effects}
    assert differences == pytest.approx({"off": 0.02, "ple": -0.03, "model.dropout=0": -0.1}, abs=0.002)
    with pytest.raises(UserError, match=r"--baseline deep .*Choose from: off, ple, wide, model.dropout=0, "):
        analyse(folder, baselines=["deep"])


@pytest.mark.parametrize("record", [True, False])
def test_a_group_is_one_factor_even_after_a_run_overrides_one_of_its_keys(lab, record):
    lab.sweep({"model": list(SIZES)}, lambda at, _: 2 - 0.1 * (at["model"] == "micro"), sets=SIZES, record=record)
    assert verdicts(analyse(lab.folder)) == {"model=micro": "helps"}
    lab.run(1.95, 0, SIZES["tiny"] | {"model.n_layers": 4})
    assert verdicts(analyse(lab.folder)) == {"model=micro": "helps", "model.n_layers=4": "cannot tell"}


def test_a_key_that_moves_with_another_is_no_factor_but_is_named(lab):
    for seed in range(2):
        for rate in 0, 0.1:
            lab.run(lab.noisy(2, seed), seed, {"model.dropout": rate, "model.attn_dropout": rate})
    report = analyse(lab.folder)
    assert [factor.name for factor in report.factors] == ["model.dropout"]
    assert "model.dropout changes together with model.attn_dropout" in warnings(report)


def test_two_spellings_of_one_config_are_one_arm(lab):
    lab.run(2.0, 0, {"model.ple": True}, choices={"model": "micro"})
    lab.run(2.1, 1, {"model.ple": True}, choices={"model": "micro_ple"})
    assert [len(arm.runs) for arm in analyse(lab.folder).arms.values()] == [2]


def test_runs_that_the_latest_sweep_does_not_list_are_placed_by_their_configs(lab):
    def score(at, seed):
        return {"off": 2, "ple": 1.9, "wide": 2.1}[at["arm"]]

    lab.sweep({"arm": ["off", "wide"]}, score, seeds=[0, 1, 2], sets=ARMS)
    lab.sweep({"arm": ["off", "ple"]}, score, seeds=[2, 3], sets=ARMS)
    lab.run(1.9, 0, ARMS["ple"], under="copied/in")

    everything = analyse(lab.folder)
    assert {arm.label: len(arm.runs) for arm in everything.arms.values()} == {"off": 4, "ple": 3, "wide": 3}
    assert verdicts(everything) == {"ple": "helps", "wide": "hurts"}
    assert left_out(everything) == [("superseded", 2)]

    planned = analyse(lab.folder, planned_only=True)
    assert {arm.label: len(arm.runs) for arm in planned.arms.values()} == {"off": 2, "ple": 2}
    assert [status for status, _ in left_out(planned)] == ["not in sweep"] * 6 + ["superseded"]


def test_an_earlier_sweep_at_another_budget_is_not_mixed_in(lab):
    for seed in range(3):
        lab.run(2.5, seed, {"model.dropout": 0.2, "train.steps": 50})
    lab.sweep({"model.dropout": [0, 0.1]}, lambda at, _: 2 + at["model.dropout"])
    seeds = {effect.name: effect.estimate.seeds for effect in analyse(lab.folder).effects}
    assert seeds == {"model.dropout=0.1": 3, "model.dropout=0.2": 0, "train.steps=50": 0}


def test_the_newest_run_counts_unless_the_sweep_declares_the_difference(lab):
    lab.run(3.0, 0, code_hash="old")
    newest = lab.run(2.0, 0, {"hardware.compile": True})
    lab.run("unfinished", 0)
    report = analyse(lab.folder)
    assert (report.factors, report.winner.path) == ([], newest.path)
    assert left_out(report) == [("incomplete", 0), ("superseded", 0)]

    lab.sweep({"hardware.compile": [False, True]}, lambda *_: 2)
    assert list(verdicts(analyse(lab.folder))) == ["hardware.compile=true"]


def test_jobs_without_a_result_are_listed(lab):
    statuses = {1: "absent", 2: "failed", 3: "unfinished", 4: "skipped"}
    report = analyse(lab.sweep(PLE, lambda at, seed: statuses.get(seed, 1.9) if at["model.ple"] else 2, seeds=range(5)))
    assert left_out(report) == [("crashed", 2), ("missing", 1), ("missing", 3), ("skipped", 4)]
    assert (report.effects[0].estimate.seeds, report.effects[0].verdict) == (1, "cannot tell")


def test_a_job_that_failed_before_it_became_a_run_gives_its_reason(lab):
    lab.sweep(PLE, lambda at, _: "absent" if at["model.ple"] else 2, seeds=[0])
    RunFolder(lab.folder / "absent").write(Failure(diverged=False, step=None, message="The text was edited."))
    assert analyse(lab.folder).statuses[-1].detail == "failed: The text was edited."


@pytest.mark.parametrize("record", [True, False])
@pytest.mark.parametrize(("crashes", "verdict"), [(2, "cannot tell"), (5, "hurts")])
def test_a_crash_counts_against_its_arm(lab, record, crashes, verdict):
    def score(at, seed):
        return "failed" if at["model.ple"] and seed < crashes else ple_helps(at, seed)

    report = analyse(lab.sweep(PLE, score, seeds=range(5), record=record))
    assert verdicts(report) == {"model.ple=true": verdict}
    assert report.effects[0].note.startswith(f"it crashed on {crashes} of 5 seeds")
    assert all("Out of memory." in why for why in tables(report)["exceptions"].columns["Why"])
    assert report.best_arm.levels == {"model.ple": False}


def test_a_crash_counts_where_an_earlier_lm_kept_only_its_failure(lab):
    def score(at, seed):
        return "absent" if at["model.ple"] and seed == 4 else ple_helps(at, seed)

    lab.sweep(PLE, score, seeds=range(5))
    assert verdicts(analyse(lab.folder)) == {"model.ple=true": "helps"}
    RunFolder(lab.folder / "absent").write(Failure(diverged=False, step=None, message="KeyError: 4"))
    report = analyse(lab.folder)
    assert report.effects[0].note.startswith("it crashed on 1 of 5 seeds")
    assert "KeyError: 4" in tables(report)["exceptions"].columns["Why"][0]
    assert verdicts(report) == {"model.ple=true": "cannot tell"}


def test_defaults_that_changed_since_a_release_without_changing_the_run_are_no_factors(lab):
    lab.run(2.0, 0, {"data.hold_out_by": "position", "tokenizer.add_roles": False})
    lab.run(2.0, 1, {"data.hold_out_by": "content", "tokenizer.add_roles": True})
    assert analyse(lab.folder).factors == []


def test_a_run_that_began_anew_was_not_resumed(lab):
    lab.run(2.0)
    anew = {"step": 0, "code_hash": "code", "precision": "fp32", "hardware": lab.run(2.0, 1).manifest().hardware}
    lab.run(1.9, 0, {"model.ple": True}, hardware={"device": "cpu", "threads": 9}, resumed_with=[anew])
    assert warnings(analyse(lab.folder)) == ""


def test_an_arm_that_diverged_once_cannot_win(lab):
    report = analyse(lab.sweep(PLE, lambda at, seed: "diverged" if at["model.ple"] and seed else ple_helps(at, seed)))
    assert report.best_arm.levels == {"model.ple": False}
    assert verdicts(report) == {"model.ple=true": "cannot tell"}


def test_runs_on_different_text_are_not_compared(lab):
    lab.run(9.0, 7, val_fingerprint="before an edit")
    for seed in range(3):
        for path, bpb in (None, 2), ("easy.txt", 1):
            for ple in False, True:
                keys = {"data.path": path, "model.ple": ple}
                lab.run(lab.noisy(bpb - 0.05 * ple, seed), seed, keys, val_fingerprint=path or "text")
    report = analyse(lab.folder)
    assert verdicts(report) == {"model.ple=true": "helps", "data.path=easy.txt": "cannot tell"}
    assert report.effects[1].estimate.difference is None
    assert left_out(report) == [("other text", 7)]
    assert report.winner.run.text == "text"


@pytest.mark.parametrize(
    ("difference", "flag"),
    [
        ({"code_hash": "edited"}, "differ in code"),
        ({"precision": "bf16"}, "differ in precision"),
        ({"hardware": {"device": "cuda"}}, "differ in hardware"),
        ({"data_fingerprint": "more"}, "differ in training data"),
        ({"resumed_with": [{"step": 9, "code_hash": "edited"}]}, "was resumed"),
    ],
)
def test_unlike_pairs_are_flagged(lab, difference, flag):
    lab.run(2.0)
    lab.run(1.9, 0, {"model.ple": True}, **difference)
    assert flag in warnings(analyse(lab.folder))


@pytest.mark.parametrize("record", [True, False])
def test_a_tuned_arm_is_compared_at_its_best_level(lab, record):
    report = analyse(lab.rates(tuned=["optim.lr"], record=record), tuned=[] if record else ["optim.lr"])
    assert [arm.tuned["optim.lr"] for arm in report.arms.values()] == [0.01, 0.1]
    assert verdicts(report) == {"model.qk_norm=true": "helps"}
    assert report.effects[0].estimate.difference == pytest.approx(-0.03, abs=0.003)
    assert "Exploratory" in warnings(report)
    assert ["qk_norm=true" in line for line in cautions(report) if "edge" in line] == [True]


@pytest.mark.parametrize("record", [True, False])
def test_each_arm_can_have_its_own_grid(lab, record):
    scores = {("muon", 0.01): 2.1, ("muon", 0.02): 2.0, ("adamw", 0.001): 2.2, ("adamw", 0.002): 2.3}
    axes = {"arm": ["muon", "adamw"], "optim.lr": [0.01, 0.02, 0.001, 0.002]}
    sets = {"muon": {"optim.name": "muon"}, "adamw": {"optim.name": "adamw"}}
    lab.sweep(axes, lambda at, _: scores[tuple(at.values())], cells=scores, sets=sets, record=record)
    report = analyse(lab.folder, tuned=["optim.lr"])
    assert [arm.label for arm in report.arms.values()] == ["muon lr=0.02", "adamw lr=0.001"]
    assert verdicts(report) == {"adamw": "hurts"}


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("result.json", "{"),
        ("result.json", '{"format_version": 1}'),
        ("manifest.json", '{"format_version": 99}'),
        ("config.yaml", "model: {}"),
        ("config.yaml", None),
    ],
)
def test_one_damaged_folder_is_listed_and_the_rest_compared(lab, file, content):
    path = lab.sweep(PLE, ple_helps, seeds=range(4)) / "run1-seed0" / file
    path.write_text(content) if content else path.unlink()
    report = analyse(lab.folder)
    assert verdicts(report) == {"model.ple=true": "helps"}
    assert [(fate.status, file in fate.detail) for fate in report.statuses if not fate.counts] == [("damaged", True)]


def test_a_copy_of_a_run_is_not_a_second_seed(lab):
    shutil.copytree(lab.run(2.0).path, lab.folder / "copy")
    (lab.folder / "loop").symlink_to(lab.folder)
    assert left_out(analyse(lab.folder)) == [("superseded", 0)]


def test_every_run_of_a_ragged_folder_is_accounted_for(lab):
    pick = random.Random(0).choice
    options = {"model.ple": [False, True], "optim.betas": [[0.9, 0.95], [0.8, 0.9]], "model.d_ff": [None, 64, 128]}
    for _ in range(40):
        keys = {key: pick(values) for key, values in options.items()}
        bpb = pick([lab.noisy(2, 0)] * 4 + ["diverged", "failed"])
        lab.run(bpb, pick([0, 1]), keys, arm=pick([None, None, "mine"]), val_fingerprint=pick("aaab"))
    report = analyse(lab.folder)
    assert len({fate.name for fate in report.statuses}) == len(report.statuses) == 40
    for arm in report.arms.values():
        assert all(run.identity == arm.runs[0].identity and run.text == arm.text for run in arm.runs)


def test_bad_input_names_the_cure(lab, tmp_path):
    with pytest.raises(UserError, match="is not a folder"):
        analyse(lab.folder)
    with pytest.raises(UserError, match="holds no runs"):
        analyse(tmp_path)
    with pytest.raises(UserError, match=r"optim.lr cannot be tuned.*Choose from: model.ple"):
        analyse(lab.sweep(PLE, ple_helps), tuned=["optim.lr"])
