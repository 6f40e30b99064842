"""A measure that is minus the bits per byte, and better when higher, must give the mirror image of each report."""

from dataclasses import replace

import pytest
from helpers import runs_in

from lm.reporting import analyse
from lm.reporting.pages.page import report_document
from lm.reporting.plots.figures import draw_plots
from lm.storage.records import Measurement, Measures

PLE, STEPS = "model.ple", "train.steps"


def ladder(lab):
    lab.sweep({PLE: [False, True]}, lambda at, _: 2 - 0.05 * at[PLE])
    lab.ladder({PLE: False}, lambda steps: 2.2 - steps / 1000, (0.5, 2))


def flip(lab):
    lab.sweep({PLE: [False, True], STEPS: [200, 800]}, lambda at, _: 2 + at[PLE] * (at[STEPS] - 400) / 4000)


def mirrored(lab):
    for run in (run for run in runs_in(lab.folder) if run.has_result()):
        result = run.result()
        shares = [-share for share in result.val_blocks.shares_of_score("final")]
        run.write(Measures({"gain": Measurement(-result.val_bpb, result.val_blocks.bytes, shares, "higher", "v1")}))
    lab.amend(question=replace(lab.record.question, score="gain", margin=0.005))
    return analyse(lab.folder)


@pytest.mark.parametrize(
    "plant",
    [ladder, flip, lambda lab: lab.rates(tuned=["optim.lr"]), lambda lab: lab.toggles(auto_seeds=True)],
    ids=["ladder", "sign flip", "tuned", "seed=auto"],
)
def test_every_finding_follows_the_direction(lab, plant):
    plant(lab)
    usual = analyse(lab.folder)
    mirror = mirrored(lab)
    for one, other in zip(usual.effects + usual.parts, mirror.effects + mirror.parts, strict=True):
        assert (other.outcome, other.note, other.p_adjusted) == (one.outcome, one.note, pytest.approx(one.p_adjusted))
        assert (other.estimate.low, other.estimate.high) == pytest.approx((-one.estimate.high, -one.estimate.low))
    assert [arm.label for arm in mirror.arms.values()] == [arm.label for arm in usual.arms.values()]
    assert (mirror.winner.path, mirror.answers.open_arms) == (usual.winner.path, usual.answers.open_arms)
    assert list(mirror.speedups.values()) == list(usual.speedups.values())


def test_the_words_and_the_plots_follow_it_too(lab):
    lab.sweep({PLE: [False, True]}, lambda at, _: 2 - 0.05 * at[PLE])
    report = mirrored(lab)
    page = report_document(report)
    assert "positive is better" in page.tables["effects"].caption
    assert page.tables["arms"].columns["gain"][0].startswith("-2.00")
    plots = draw_plots(report, "svg")
    assert plots.keys() == {"effects", "cost"}
    assert all(label.encode() in plots["effects"].images["svg"] for label in ("in gain", "← worse  |  better →"))


@pytest.mark.parametrize(
    ("values", "verdict", "note"),
    [
        ([0, 0, 0, 1, 1, 1], "helps", ""),
        ([0, 0.2, 0.5, 0.7], "cannot tell", "both seeds gave the very same difference"),
        ([0, 0.1, 0, 0, 1, 1.1, 1.2, None], "cannot tell", "some runs have no value of gain"),
    ],
)
def test_coarse_and_missing_values(lab, values, verdict, note):
    seeds = len(values) // 2
    for place, value in enumerate(values):
        run = lab.run(lab.noisy(2, 0), place % seeds, {PLE: place >= seeds})
        run.write(Measures({} if value is None else {"gain": Measurement(value, better="higher")}))
    report = analyse(lab.folder, score="gain")
    assert (report.effects[0].verdict, report.margin) == (verdict, 0)
    assert report.effects[0].note.startswith(note)


def test_a_source_is_a_score_in_bits_per_byte(lab):
    def extra(at):
        return {"result": {"val_bpb_by_source": {"chat.jsonl": lab.noisy(3 + 0.1 * at[PLE], 0), "books": 1}}}

    report = analyse(lab.sweep({PLE: [False, True]}, lambda at, _: 2 - 0.1 * at[PLE], extra=extra), score="chat.jsonl")
    assert report_document(report).answer == [
        "By val_bpb_by_source.chat.jsonl (lower is better): model.ple=true hurts."
    ]
    assert (report.margin, report.effects[0].estimate.difference) == (0.005, pytest.approx(0.1, abs=0.01))
