"""Which score a report goes by when runs mask tokens."""

import json
import math

import pytest
from wandb_files import metric_names

import lm
from lm.reporting import analyse, open_arms
from lm.reporting.outputs.wandb_dashboard import build_workspace
from lm.reporting.pages.cautions import cautions
from lm.reporting.pages.headline import answer
from lm.storage import metrics
from lm.storage.records import TextPart

PLE, ROLES = "model.ple", "loss.ignore_roles"
OF_AN_EARLIER_LM = {"val_parts": []}


def masked_sweep(lab, roles=lambda levels: ["user"], has_score=lambda levels: True, **question):
    """On all tokens, both arms are worse than guessing and PLE hurts. On the answers it helps."""

    def extra(levels):
        score = lab.noisy(0.5 - 0.3 * levels[PLE], 0)
        trained = {"val_bpb_trained": score, "best_val_bpb_trained": score, "val_loss_trained": 2 * score}
        return {"keys": {ROLES: roles(levels)}, "result": OF_AN_EARLIER_LM | (trained if has_score(levels) else {})}

    worst = 12 if all(has_score({PLE: level}) for level in (False, True)) else 3
    return lab.sweep({PLE: [False, True]}, lambda at, _: worst + at[PLE], extra=extra, **question)


def test_the_headline_and_the_effects_follow_the_trained_tokens(lab):
    results = lm.report(masked_sweep(lab))
    assert (results.answer, results.score) == ("On the trained tokens: model.ple=true helps.", "val_bpb_trained")
    content = json.loads((lab.folder / "report.json").read_text())
    assert content["score"] == "val_bpb_trained"
    (effect,) = content["effects"]
    assert (effect["verdict"], results.effects.verdict[0]) == ("helps", "helps")
    assert effect["difference"] == pytest.approx(-0.3, abs=0.01)
    assert [arm["val_bpb"] for arm in content["arms"]] == pytest.approx([12, 13], abs=0.01)
    assert [arm["val_bpb_trained"] for arm in content["arms"]] == pytest.approx([0.5, 0.2], abs=0.01)
    assert content["winner"]["val_bpb_trained"] == pytest.approx(0.2, abs=0.01)
    assert results.runs.val_bpb_trained.notna().all()


@pytest.mark.parametrize(
    "unlike",
    [
        {"roles": lambda at: ["user", "system"][: 1 + at[PLE]]},
        {"has_score": lambda at: at[PLE]},
        {"has_score": lambda at: False, "auto_seeds": True},
    ],
)
def test_runs_without_a_score_on_the_shared_tokens_get_no_verdict(lab, unlike):
    results = lm.report(masked_sweep(lab, **unlike))
    assert results.answer.endswith("Cannot tell for model.ple=true.")
    assert results.effects.note[0] == "some runs lack a score on the tokens that all arms train on"
    assert (results.effects.difference[0], results.winner) == (None, None)
    assert ["an earlier lm stored" in text for text in results.warnings if "tokens that all" in text] == [True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fate", [2, "failed"])
def test_a_tuned_sweep_with_a_ladder_is_reported_though_one_arm_has_no_score(lab, fate):
    trained = {"val_bpb_trained": 1, "best_val_bpb_trained": 1, "val_loss_trained": 1}

    def extra(at):
        return {"keys": {ROLES: ["user"]}, "result": trained if at[PLE] else OF_AN_EARLIER_LM}

    axes = {PLE: [False, True], "optim.lr": [0.01, 0.02]}
    lab.sweep(axes, lambda at, _: 2 if at[PLE] else fate, extra=extra, tuned=["optim.lr"])
    lab.ladder({PLE: False, "optim.lr": 0.01}, lambda _: 2, [2], keys={ROLES: ["user"]})
    results = lm.report(lab.folder)
    assert results.effects.verdict[0] == ("helps" if fate == "failed" else "cannot tell")
    assert results.arms.speedup_flops[1:].isna().all()


def part(bits, *masks):
    return TextPart([list(mask) for mask in masks], 50, 100, 100 * bits * math.log(2), 100 * bits * math.log(2))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")
def test_arms_that_mask_differently_are_compared_on_what_they_all_train_on(lab):
    def extra(at):
        """Masking makes the questions far worse, and the answers a little better."""
        masks = bool(at[ROLES])
        answers = lab.noisy(2.6 - 0.1 * masks, 0)
        result = {"val_parts": [part(2 + masks, ("role", "user")), part(answers, ("role", "assistant"))]}
        trained = {"val_bpb_trained": answers, "best_val_bpb_trained": answers, "val_loss_trained": answers}
        return {"result": result | trained if masks else result}

    results = lm.report(lab.sweep({ROLES: [[], ["user"]]}, lambda at, _: 2.3 + 0.45 * len(at[ROLES]), extra=extra))
    assert results.answer == "On the tokens that all arms train on: loss.ignore_roles=[user] helps."
    assert (results.effects.difference[0], results.warnings) == (pytest.approx(-0.1, abs=0.01), [])
    assert list(results.arms.val_bpb_trained) == pytest.approx([2.6, 2.5], abs=0.01)
    assert not (lab.folder / "report-figures" / "curves.svg").exists()
    assert not {metrics.VAL_BPB, metrics.VAL_BPB_TRAINED} & metric_names(build_workspace(lab.folder))


@pytest.mark.parametrize(
    "arms",
    [
        {
            "questions": ({ROLES: ["assistant"]}, [part(2, ("role", "user")), part(3, ("role", "assistant"))]),
            "answers": ({ROLES: ["user"]}, [part(3, ("role", "user")), part(2, ("role", "assistant"))]),
        },
        {
            "in_pieces": ({}, [part(2)]),
            "as_a_symbol": ({"loss.ignore_symbols": ["<url>"]}, [part(1), part(3, ("symbol", "<url>"))]),
        },
    ],
)
def test_arms_with_no_tokens_in_common_get_no_verdict(lab, arms):
    sets = {name: keys for name, (keys, _) in arms.items()}
    lab.sweep(
        {"arm": list(arms)}, lambda *_: 2, sets=sets, extra=lambda at: {"result": {"val_parts": arms[at["arm"]][1]}}
    )
    report = analyse(lab.folder)
    assert (report.effects[0].estimate.difference, report.winner) == (None, None)
    assert "Cannot tell" in answer(report)[0]
    assert "There is no score on the tokens that all arms train on" in cautions(report)[0]


def test_auto_seeds_go_on_while_the_trained_score_is_undecided(lab):
    def extra(levels):
        score = 0.5 + lab.random.gauss(0, 0.05)
        trained = {"val_bpb_trained": score, "best_val_bpb_trained": score, "val_loss_trained": score}
        return {"keys": {ROLES: ["user"]}, "result": trained}

    assert len(open_arms(lab.sweep({PLE: [False, True]}, lambda at, _: 2 + at[PLE], extra=extra, auto_seeds=True))) == 2
