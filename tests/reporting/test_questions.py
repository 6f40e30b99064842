"""Verdicts by level, on best scores, within a margin, at equal time and under seed=auto, from planted folders."""

import errno
import html
import json
import math
from dataclasses import replace

import pytest
from scipy import stats

from lm.errors import UserError
from lm.reporting import analyse, answers, open_arms
from lm.reporting.answers import make_report, print_answer
from lm.reporting.outputs.notebook import Results
from lm.reporting.pages.page import report_document
from lm.storage.sweep_record import Timing

PLE = {"model.ple": [False, True]}
BY_STEPS = PLE | {"train.steps": [200, 800]}


def flipping(at, seed):
    return 2 - at["train.steps"] / 4000 + at["model.ple"] * (0.05 if at["train.steps"] == 800 else -0.05)


def content(folder, **options):
    report = analyse(folder, **options)
    return report_document(report).content


def test_a_sign_that_flips_is_the_headline_without_being_asked(lab):
    found = content(lab.sweep(BY_STEPS, flipping))
    assert found["answer"].startswith(
        "The answer depends on another setting: model.ple=true helps at train.steps=200, and hurts at 800."
    )
    assert found["effects"][0]["verdict"] == "depends"
    assert [(part["at"], part["verdict"]) for part in found["sign_flips"]] == [(200, "helps"), (800, "hurts")]


def test_a_flip_that_falls_short_of_a_verdict_is_a_caution(lab):
    def score(at, seed):
        return 2 + at["model.ple"] * (0.1 + 0.035 * (seed - 1)) * (1 if at["train.steps"] == 800 else -1)

    found = content(lab.sweep(PLE | {"train.steps": [200, 400, 800]}, score))
    assert "depends" not in found["answer"]
    assert any("model.ple=true helps may depend on train.steps" in caution for caution in found["warnings"])


def test_by_gives_paired_tests_at_each_level_even_on_different_texts(lab):
    def score(at, seed):
        return {"en": 2, "ja": 1.4}[at["data.path"]] - 0.02 * at["model.ple"]

    lab.sweep(PLE | {"data.path": ["en", "ja"]}, score, extra=lambda at: {"val_fingerprint": at["data.path"]})
    report = analyse(lab.folder, by="data.path")
    for part in report.effects_by:
        assert part.pairs == [tuple({"model.ple": ple, "data.path": part.at} for ple in (False, True))]
        test = stats.ttest_rel(*(report.arms[levels].finished for levels in reversed(part.pairs[0])))
        assert (part.estimate.low, part.estimate.high) == pytest.approx(test.confidence_interval())
        assert test.pvalue <= part.p_adjusted <= 3 * test.pvalue * 1.0001
    page = report_document(report)
    assert (page.answer, page.cautions) == (["model.ple=true helps at every value of data.path."], [])


def test_the_answer_names_an_average_that_its_levels_cannot_tell(lab):
    def score(at, seed):
        luck = 0.1 * (seed - 1) * (1 if at["train.steps"] == 800 else -1)
        return 2 + at["model.ple"] * (luck - 0.05)

    found = content(lab.sweep(BY_STEPS, score, by="train.steps"))
    assert [each["verdict"] for each in found["effects"][:1] + found["effects_by"]] == ["helps", *["cannot tell"] * 2]
    assert found["answer"].endswith("On average over train.steps, model.ple=true helps.")


def test_interactions_are_on_the_answers_score(lab):
    def extra(at):
        return {"result": {"best_val_bpb": 1.5 - 0.2 * (at["model.ple"] and at["train.steps"] == 800)}}

    found = content(lab.sweep(BY_STEPS, lambda *_: 2, extra=extra, metric="best"))
    assert found["interactions"][0]["difference"] == pytest.approx(-0.2)


def test_a_copy_from_a_seed_auto_sweep_is_a_seed_like_any_other(lab):
    lab.sweep(PLE, lambda *_: 2, extra=lambda at: {"automatic": [] if at["model.ple"] else ["seed"]})
    assert content(lab.folder)["warnings"] == []
    (lab.folder / "sweep.json").unlink()
    assert "come from a seed=auto sweep" in content(lab.folder)["warnings"][0]


@pytest.mark.parametrize(
    ("overlap", "shown", "cautions"), [(None, "not recorded", 0), (0.01, "1.0%", 0), (0.6, "60.0%", 1)]
)
def test_the_overlap_is_stated_and_a_large_one_bars_a_verdict(lab, overlap, shown, cautions):
    lab.run(2.0, seed=3, overlap=None)  # an earlier lm's, on the same text
    lab.sweep(
        PLE,
        lambda at, seed: 2 + seed / 100 - (0.1 + seed / 1000) * at["model.ple"],
        extra=lambda at: {"overlap": overlap if at["model.ple"] else None},
    )
    page = report_document(report := analyse(lab.folder))
    assert [effect.verdict for effect in report.effects] == ["cannot tell" if cautions else "helps"]
    assert dict(page.tables["setup"].rows)["Overlap"].split("; ")[-1].startswith(shown)
    assert [caution[:26] for caution in page.cautions] == ["60% of the validation text"] * cautions


@pytest.mark.parametrize(
    ("best_step", "checkpoint", "seed", "model", "words"),
    [
        (50, False, 1, "", "1.5000 bits per byte, with the weights of step 50."),
        (None, True, 1, "checkpoints/best.ckpt", "1.5000 bits per byte, with earlier weights than its last."),
        (None, False, 0, "", "2.0000 bits per byte."),
    ],
)
def test_the_winner_is_the_best_weights_that_were_kept(lab, best_step, checkpoint, seed, model, words):
    runs = [
        lab.run(2.0, 0, result={"best_val_bpb": 1.9, "best_step": best_step}),
        lab.run(3.0, 1, result={"best_val_bpb": 1.5, "best_step": best_step}),
    ]
    for run in runs if checkpoint else ():
        run.checkpoint("best").parent.mkdir()
        run.checkpoint("best").touch()
    report = analyse(lab.folder)
    page = report_document(report)
    assert Results(report).winner == runs[seed].path / model
    assert page.paragraphs["next"][0].text == f"The best run is seed {seed}, at {words} To try it:"
    assert page.fields["winner"]["command"].split()[2] == str(runs[seed].path / model)
    assert page.content["winner"]["val_bpb"] == float(words[:6])


def test_a_bad_question_names_the_cure(lab):
    lab.sweep(BY_STEPS, flipping, by="model.dropout")
    assert "ablation.by=model.dropout does not vary" in content(lab.folder)["warnings"][0]
    with pytest.raises(UserError, match=r"--by steps does not vary.*Choose from: model.ple, train.steps"):
        analyse(lab.folder, by="steps")
    with pytest.raises(UserError, match=r"--by train\.steps is tuned"):
        analyse(lab.folder, by="train.steps", tuned=["train.steps"])
    with pytest.raises(UserError, match=r"--metric=last .*final, best"):
        analyse(lab.folder, metric="last")


def test_best_scores_lead_the_answer_and_the_effects(lab):
    lab.sweep(PLE, lambda at, _: 2.4 + 0.1 * at["model.ple"], metric="best")
    for fate in analyse(lab.folder).statuses:
        result = json.loads((fate.run.path / "result.json").read_text())
        result["best_val_bpb"] = lab.noisy(2 - 0.03 * fate.levels["model.ple"], fate.seed)
        (fate.run.path / "result.json").write_text(json.dumps(result))
    found = content(lab.folder)
    assert (found["answer"], found["metric"]) == ("By best score: model.ple=true helps.", "best")
    assert [key for key in found if key.startswith("effects")] == ["effects", "effects_by"]
    assert found["effects"][0]["verdict"] == "helps"
    assert content(lab.folder, metric="final")["effects"][0]["verdict"] == "hurts"


@pytest.mark.parametrize(("margin", "negligible"), [(0.01, True), (0, False)])
def test_an_interval_within_the_margin_is_too_small_to_matter(lab, margin, negligible):
    found = content(lab.sweep(PLE, lambda *_: 2, seeds=range(5), margin=margin))
    assert found["effects"][0]["verdict"] == ("too small to matter" if negligible else "cannot tell")
    assert ("too small" in found["answer"]) == negligible


def test_two_arms_that_share_their_runs_are_named(lab):
    lab.sweep({"arm": ["b"]}, lambda *_: 2, sets={"b": {}})
    twins = [replace(job, levels={"arm": "a"}) for job in lab.record.jobs]
    found = content(lab.amend(axes={"arm": ["a", "b"]}, jobs=twins + lab.record.jobs))
    assert found["warnings"] == ["a and b have the same settings, so their runs count once, as b."]


def test_no_arm_wins_by_having_only_lucky_seeds(lab):
    for seed, luck in enumerate([0, 0, 0, -0.5]):
        lab.run(lab.noisy(2 + luck, seed), seed)
        if seed < 3:
            lab.run(lab.noisy(1.95, seed), seed, {"model.ple": True})
    page = report_document(analyse(lab.folder))
    assert page.answer == ["model.ple=true helps."]
    assert "the best mean score, compared seed for seed, is ple=true." in page.paragraphs["next"][0].text
    assert analyse(lab.folder, tuned=["model.ple"]).best_arm.tuned == {"model.ple": True}


def test_a_huge_but_finite_loss_counts_as_divergence_but_overfitting_does_not(lab):
    effect = analyse(lab.sweep(PLE, lambda at, seed: 10.0 ** (1 + 2 * seed) if at["model.ple"] else 2)).effects[0]
    assert (effect.verdict, effect.note) == ("hurts", "it diverged on 3 of 3 seeds")
    overfit = lab.run(2.0, 9, result={"val_loss": 14.0, "val_bpb": 5.6})
    assert [fate.status for fate in analyse(lab.folder).statuses if fate.run.path == overfit.path] == ["finished"]


@pytest.mark.parametrize(
    ("keys", "error", "verdict"),
    [("ab", 0.1, "cannot tell"), ("ab", 0.002, "helps"), ("aa", 0.1, "helps"), (None, 0.1, "cannot tell")],
)
def test_equal_time_allows_for_the_timing(lab, keys, error, verdict):
    def timed(at):
        steps = 180 if at["model.ple"] else 200
        timing = keys and Timing(30 / steps, error, keys[at["model.ple"]])
        result = {"steps": steps, "tokens": 2048 * steps, "train_seconds": 999}
        return {"keys": {"train.steps": None, "train.minutes": 0.5}, "timing": timing, "result": result}

    report = analyse(lab.sweep(PLE, lambda at, _: 2 - 0.03 * at["model.ple"], extra=timed))
    steepest = 0.6 / math.log(4)  # of the planted curves, from a quarter of the way to the end
    assert report.effects[0].estimate.timing_error == pytest.approx(
        0 if keys == "aa" else steepest * error * math.sqrt(2)
    )
    assert report.effects[0].verdict == verdict
    page = report_document(report)
    assert page.held_equal.startswith("Held equal in each comparison: the training time (0.5 minutes).")
    assert ["no timing" in caution for caution in page.cautions] == [True] * (keys is None)
    assert [arm.seconds for arm in report.arms.values()] == pytest.approx([30, 30] if keys else [999, 999])


def test_seed_auto_spends_seeds_on_open_questions_and_keeps_closed_answers(lab):
    sets = {"base": {}, "clear": {"model.ple": True}, "same": {"model.qk_norm": True}, "noisy": {"model.d_ff": 64}}

    def score(at, seed):
        return 2 + {"base": 0, "clear": -0.2, "same": 0, "noisy": 0.1 * (-1) ** seed}[at["arm"]]

    def run(seeds, arms):
        jobs = lab.record.jobs if seeds[0] else []
        lab.sweep(
            {"arm": list(sets)}, score, seeds, sets=sets, cells=[(arm,) for arm in arms], auto_seeds=True, margin=0.02
        )
        return lab.amend(jobs=jobs + lab.record.jobs)

    folder = run([0, 1, 2], sets)
    files, early = set(folder.rglob("*")), content(folder)["effects"]
    assert open_arms(folder) == [{"arm": "base"}, {"arm": "noisy"}]
    assert set(folder.rglob("*")) == files
    assert [each["verdict"] for each in early[:2]] == ["helps", "too small to matter"]

    run([3, 4], ["base", "noisy", "clear"])
    assert open_arms(folder) == [{"arm": "base"}, {"arm": "noisy"}]
    lab.run(9.0, 3, sets["same"], arm="same")  # a run that the sweep did not plan
    run(range(5, 10), ["base", "noisy"])
    assert open_arms(folder) == [{"arm": "base"}, {"arm": "noisy"}]
    run(range(10, 20), ["base", "noisy"])
    late = content(folder)["effects"]
    assert (late[:2], late[2]["seeds"], open_arms(folder)) == (early[:2], 20, [])

    # A look that a failure left incomplete is not taken.
    lab.amend(jobs=[*lab.record.jobs[:-1], replace(lab.record.jobs[-1], folder="absent")])
    assert content(folder)["effects"][2]["seeds"] == 10


def test_seed_auto_by_level_extends_only_the_open_level(lab):
    def score(at, seed):
        return 2 + at["model.ple"] * (-0.2 if at["train.steps"] == 200 else 0.1 * (-1) ** seed)

    lab.sweep(BY_STEPS, score, auto_seeds=True, by="train.steps")
    assert open_arms(lab.folder) == [{"model.ple": ple, "train.steps": 800} for ple in (False, True)]


def test_seed_auto_spends_no_more_seeds_on_an_arm_that_crashed(lab):
    lab.sweep(PLE, lambda at, seed: "failed" if at["model.ple"] and seed == 2 else 2 - at["model.ple"], auto_seeds=True)
    [effect] = content(lab.folder)["effects"]
    assert (effect["verdict"], effect["level_crashed"], open_arms(lab.folder)) == ("cannot tell", 1, [])


def test_seed_auto_gives_no_verdict_before_its_first_look(lab):
    lab.sweep(PLE, lambda at, seed: "absent" if seed == 2 else 2 - at["model.ple"], auto_seeds=True)
    assert (content(lab.folder)["effects"][0]["verdict"], open_arms(lab.folder)) == ("cannot tell", [])


def test_out_leaves_the_sweep_alone_and_python_gets_the_same_answer(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = set(lab.sweep(BY_STEPS, flipping).rglob("*"))
    results = Results(make_report(lab.folder, by="train.steps", out=tmp_path / "paper"))
    assert set(lab.folder.rglob("*")) == files
    stored = json.loads((tmp_path / "paper" / "report.json").read_text("utf-8"))
    assert stored["confirm_command"].endswith(" experiment=paper/confirm.yaml")
    assert (tmp_path / "paper" / stored["runs_folder"] / stored["winner"]["folder"]).samefile(results.winner)
    assert "train.steps" in (tmp_path / "paper" / "report-figures" / "effects_by.svg").read_text("utf-8")

    assert results.answer == stored["answer"]
    assert results.answer in repr(results)
    assert (
        list(results.effects_by["verdict"]) == [each["verdict"] for each in stored["effects_by"]] == ["helps", "hurts"]
    )
    assert list(results.effects["difference"]) == [each["difference"] for each in stored["effects"]]
    means = results.runs.groupby(["model.ple", "train.steps"])["val_bpb"].mean()
    assert list(results.arms["val_bpb"]) == pytest.approx(list(means))
    assert all((folder / "result.json").is_file() for folder in results.runs["folder"])
    frame = results._repr_html_()
    assert frame.count("<") == 2
    assert "<style>" in html.unescape(frame)


def test_a_read_only_folder_still_gets_its_tables(lab, capsys, monkeypatch):
    def refuse(path, *_):
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr(answers, "write_json", refuse)  # permissions would not stop root
    print_answer(make_report(lab.sweep(PLE, lambda at, _: 2 - at["model.ple"])))
    printed = capsys.readouterr()
    assert "model.ple=true helps." in printed.out
    assert "report.html" not in printed.out
    assert "--out DIR" in printed.err
    with pytest.raises(UserError, match=r"--out .* cannot be written to"):
        make_report(lab.folder, out=lab.folder / "elsewhere")


@pytest.mark.parametrize(("steps", "verdict"), [(12, "cannot tell"), (20, "helps")])
def test_a_run_that_is_mostly_warm_up_gets_no_verdict(lab, steps, verdict):
    keys = {"train.steps": steps, "optim.warmup": 10}
    folder = lab.sweep(
        {"model.ple": [False, True]}, lambda at, _: 2 - at["model.ple"] / 10, extra=lambda _: {"keys": keys}
    )
    [effect] = analyse(folder).effects
    assert effect.verdict == verdict
    assert ("warm-up" in effect.note) == (verdict == "cannot tell")


def test_text_that_was_left_out_and_an_unknown_past_are_stated(lab):
    lab.sweep(PLE, lambda *_: 2, extra=lambda _: {"overlap": 0, "left_out": 0.25, "unknown_past": True})
    page = report_document(analyse(lab.folder))
    assert dict(page.tables["setup"].rows)["Overlap"].startswith("25.0% of the validation text was trained on")
    assert any("does not know all" in caution for caution in page.cautions)
