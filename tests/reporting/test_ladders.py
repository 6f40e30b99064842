"""Speed-ups from planted folders, on a baseline whose score follows a known law."""

import shlex

import pytest

from lm.config.expand import expand
from lm.reporting import analyse
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.pages.page import report_document
from lm.reporting.plots.figures import draw_plots
from lm.storage.sweep_record import Timing

PLE = {"model.ple": [False, True]}
OFF = {"model.ple": False}
TIMINGS = {False: Timing(0.1, 0.02, "off"), True: Timing(0.125, 0.02, "on")}


def law(steps):
    return 1.2 + 0.55 * (steps / 200) ** -0.25


def climb(lab, worth, baseline=law, multiples=(0.5, 2)):
    """PLE scores as the baseline would with `worth` times the steps."""
    lab.sweep(
        PLE, lambda at, _: law(200 * worth ** at["model.ple"]), extra=lambda at: {"timing": TIMINGS[at["model.ple"]]}
    )
    return lab.ladder(OFF, baseline, multiples, timing=TIMINGS[False])


def outputs(folder, **options):
    report = analyse(folder, **options)
    page = report_document(report)
    return page, page.content["arms"]


def longer_ladder(page):
    return next((step.code[0] for step in page.paragraphs["next"] if "ablation.ladder" in step.code[0]), None)


def test_a_speed_up_is_read_off_the_ladder_in_flops_and_in_timed_seconds(lab):
    page, (_, ple) = outputs(climb(lab, 1.4))
    flops, seconds = ple["speedup_flops"], ple["speedup_seconds"]
    assert flops["low"] < 1.4 < flops["high"] < 1.5
    assert seconds["value"] == pytest.approx(flops["value"] / 1.25)
    assert seconds["high"] / seconds["low"] > 1.05 * flops["high"] / flops["low"]
    assert page.remarks[1].startswith(f"ple=true: the baseline needs {flops['value']:.3g} times the compute (")
    assert (page.answer, page.cautions, longer_ladder(page)) == (["model.ple=true helps."], [], None)
    assert "training speed -20%" in page.tables["effects"].rows[0][7]
    assert "training FLOPs" in draw_plots(analyse(lab.folder), "svg")["compute"].images["svg"].decode()


def test_arms_are_ranked_by_their_speed_up(lab):
    worth = {"baseline": 1, "poor": 0.7, "great": 3, "awful": 0.2, "good": 1.4, "greatest": 5}
    sets = {name: {f"ideas.{name}": True} for name in worth} | {"baseline": {}}
    lab.sweep({"arm": list(worth)}, lambda at, _: law(200 * worth[at["arm"]]), sets=sets)
    page, _ = outputs(lab.ladder({"arm": "baseline"}, law, (0.5, 2)))
    assert [row[0] for row in page.tables["speedups"].rows] == [
        "greatest",
        "great",
        "good",
        "baseline",
        "poor",
        "awful",
    ]
    assert page.remarks[1].startswith("greatest: ")


@pytest.mark.parametrize(
    ("worth", "ratio", "words", "ladder"),
    [
        (3, {"value": None, "low": 2, "high": None}, "more than 2 times the compute", "[0.5,1,2,4]"),
        (0.3, {"value": None, "low": None, "high": 0.5}, "less than 0.5 times the compute", "[0.25,0.5,1,2]"),
    ],
)
def test_beyond_the_ladder_there_is_a_bound_and_a_command(lab, worth, ratio, words, ladder):
    page, (_, ple) = outputs(climb(lab, worth))
    assert ple["speedup_flops"] == pytest.approx(ratio)
    assert words in page.remarks[1]
    assert shlex.split(longer_ladder(page)) == [f"ablation.ladder={ladder}"]


@pytest.mark.parametrize("beyond", [1.75, 1.8, "diverged"])
def test_a_baseline_that_has_stopped_improving_gives_no_figure(lab, beyond):
    page, (_, ple) = outputs(climb(lab, 1.4, lambda steps: law(steps) if steps < 200 else beyond))
    assert ple["speedup_flops"] is ple["speedup_seconds"] is longer_ladder(page) is None
    assert "stopped improving at 1 times its budget" in page.remarks[1]


def test_the_baseline_trained_longer_is_worth_one(lab):
    lab.sweep({"train.steps": [200, 300]}, lambda at, _: law(at["train.steps"]))
    _, (_, longer) = outputs(lab.ladder({"train.steps": 200}, law, [2]))
    assert longer["speedup_flops"]["value"] == pytest.approx(1, abs=0.05)


def test_rungs_stay_rungs_after_sweep_json_is_gone(lab):
    _, (_, planned) = outputs(climb(lab, 1.4))
    (lab.folder / "sweep.json").unlink()
    page, (_, ple) = outputs(lab.folder)
    assert (ple["speedup_flops"], ple["speedup_seconds"]) == (planned["speedup_flops"], None)
    assert page.answer == ["model.ple=true helps."]


def test_each_level_of_by_has_its_own_ladder(lab):
    worths = {200: 1.6, 1600: 0.7}

    def score(at, seed):
        return law(at["train.steps"] * worths[at["train.steps"]] ** at["model.ple"])

    lab.sweep(PLE | {"train.steps": list(worths)}, score, by="train.steps")
    for steps in worths:
        lab.ladder(OFF | {"train.steps": steps}, law, [0.5, 2])
    _, arms = outputs(lab.folder)
    assert [arm["speedup_flops"]["value"] for arm in arms] == pytest.approx([1, 1, 1.6, 0.7], rel=0.05)


def test_each_rung_counts_at_its_own_best_tuned_level(lab):
    def penalty(rate, steps):
        return 0.05 * (rate != (0.01 if steps > 200 else 0.02))

    rates = [0.01, 0.02]
    axes = PLE | {"optim.lr": rates}
    lab.sweep(axes, lambda at, _: law(200 * 1.5 ** at["model.ple"]) + penalty(at["optim.lr"], 200), tuned=["optim.lr"])
    for rate in rates:
        lab.ladder(OFF | {"optim.lr": rate}, lambda steps, rate=rate: law(steps) + penalty(rate, steps), [0.5, 2])
    _, (_, ple) = outputs(lab.folder)
    assert ple["speedup_flops"]["value"] == pytest.approx(1.5, rel=0.05)


@pytest.mark.parametrize("record", [True, False])
def test_settings_fitted_to_the_passes_are_no_factor_and_cost_no_rung(lab, record):
    def extra(levels):
        dropout = 0.1 - 0.01 * levels["model.ple"] - 0.01 * levels["model.qk_norm"]
        return {"keys": {"model.dropout": dropout}, "automatic": ["model.dropout"]}

    axes = {"model.ple": [False, True], "model.qk_norm": [False, True]}
    lab.sweep(axes, lambda at, _: 2 - 0.05 * at["model.ple"], extra=extra, record=record)
    for seed in range(3):
        lab.run(
            lab.noisy(1.9, seed), seed, {"train.steps": 400, "model.dropout": 0.2}, rung=2, automatic=["model.dropout"]
        )
    report = analyse(lab.folder)
    assert {factor.name for factor in report.factors} == axes.keys()
    assert len(report.rungs) == 3
    assert not any("dropout" in caution for caution in report_document(report).cautions)
    assert report.changes(report.effects[0])["model.dropout"] == pytest.approx((0.1, 0.09))
    write_confirmation(report, lab.folder)
    confirming = expand([f"experiment={lab.folder / 'confirm.yaml'}"])
    assert all(isinstance(spec.config.model.dropout, float) for spec in confirming.specs)
