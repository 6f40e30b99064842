"""Which score a report goes by when runs mask tokens."""

import json

import pytest

import lm
from lm.reporting import analyse, open_arms
from lm.reporting.answer import answer
from lm.reporting.cautions import cautions

PLE, ROLES = "model.ple", "loss.ignore_roles"


def masked_sweep(lab, roles=lambda levels: ["user"], has_score=lambda levels: True, **question):
    """On all tokens, both arms are worse than guessing and PLE hurts. On the answers it helps."""

    def extra(levels):
        score = lab.noisy(0.5 - 0.3 * levels[PLE], 0)
        trained = {"val_bpb_trained": score, "best_val_bpb_trained": score, "val_loss_trained": 2 * score}
        return {"keys": {ROLES: roles(levels)}, "result": trained if has_score(levels) else {}}

    worst = 12 if all(has_score({PLE: level}) for level in (False, True)) else 3
    return lab.sweep({PLE: [False, True]}, lambda at, _: worst + at[PLE], extra=extra, **question)


def test_the_headline_follows_the_trained_tokens_and_effects_keep_their_meaning(lab, svg_only):
    results = lm.report(masked_sweep(lab))
    assert (results.answer, results.score) == ("On the trained tokens: model.ple=true helps.", "val_bpb_trained")
    content = json.loads((lab.folder / "report.json").read_text())
    assert content["score"] == "val_bpb_trained"
    (on_all,), (on_trained,) = content["effects"], content["effects_trained"]
    assert (on_all["verdict"], on_trained["verdict"], results.effects.verdict[0]) == ("hurts", "helps", "helps")
    assert (on_all["difference"], on_trained["difference"]) == pytest.approx((1, -0.3), abs=0.01)
    assert [arm["val_bpb"] for arm in content["arms"]] == pytest.approx([12, 13], abs=0.01)
    assert [arm["val_bpb_trained"] for arm in content["arms"]] == pytest.approx([0.5, 0.2], abs=0.01)
    assert content["winner"]["val_bpb_trained"] == pytest.approx(0.2, abs=0.01)
    assert results.runs.val_bpb_trained.notna().all()


@pytest.mark.parametrize(
    ("unlike", "caution"),
    [
        ({"roles": lambda at: ["user", "system"][: 1 + at[PLE]]}, "The arms mask different tokens"),
        ({"has_score": lambda at: at[PLE]}, "no score on the trained tokens for 3 runs"),
    ],
)
def test_it_falls_back_to_all_tokens_and_says_so(lab, unlike, caution):
    report = analyse(masked_sweep(lab, **unlike))
    assert answer(report) == ["On all tokens, masked ones included: model.ple=true hurts."]
    assert any(caution in text for text in cautions(report))


def test_auto_seeds_go_on_while_the_trained_score_is_undecided(lab):
    def extra(levels):
        score = 0.5 + lab.random.gauss(0, 0.05)
        trained = {"val_bpb_trained": score, "best_val_bpb_trained": score, "val_loss_trained": score}
        return {"keys": {ROLES: ["user"]}, "result": trained}

    assert len(open_arms(lab.sweep({PLE: [False, True]}, lambda at, _: 2 + at[PLE], extra=extra, auto_seeds=True))) == 2
