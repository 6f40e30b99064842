import json

import pytest
from reporting.conftest import Lab

import lm
from lm.errors import UserError
from lm.storage.scales_record import NextStep, PlannedCopy, ScalesRecord, Size

SIZES = 100_000, 200_000, 400_000
REAL = 3_200_000  # three more doublings


def size(parameters):
    return Size(parameters, text_tokens=parameters // 4, passes=8, steps=200, width=64, layers=2, flops=1e12)


def copies(folder, effects, arm="mine"):
    planned = [PlannedCopy(f"copy-{parameters}", 0.25, size(parameters), []) for parameters in SIZES]
    for copy, effect in zip(planned, effects, strict=True):

        def score(at, _, effect=effect):
            return 2 if at["arm"] == "plain" else effect if isinstance(effect, str) else 2 + effect

        sets = {"plain": {}, arm: {"model.ple": True}}
        Lab(folder / copy.folder).sweep({"arm": ["plain", arm]}, score, seeds=range(5), sets=sets)
    ScalesRecord("python -m lm.train", "", 5, [*range(5)], size(REAL), planned, NextStep(20, 900_000)).write(folder)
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
        (parameters, 8, 1) for parameters in SIZES
    ]


def test_an_arms_name_stays_text(tmp_path):
    lm.report(copies(tmp_path, [-0.03] * 3, arm="<script>$x^$"))
    for name in "report.html", "report.md":
        assert "<script>" not in (tmp_path / name).read_text(encoding="utf-8")


def test_copies_are_not_taken_for_the_arms_of_one_sweep(tmp_path, lab):
    with pytest.raises(UserError, match="scaled-down copies"):
        lm.report(copies(tmp_path / "copies", [-0.03] * 3), lab.toggles())
