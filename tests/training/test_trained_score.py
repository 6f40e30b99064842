"""With masks, the score that drives every choice is the one on the tokens that are trained."""

import itertools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SMALL, config_of, job_of, runs_in, train

import lm
from lm.cli import main as lm_command
from lm.data.history import Scored
from lm.data.masks import trained_in_validation, trained_tokens
from lm.launch.search import trial_score
from lm.storage.checkpoint import load_checkpoint
from lm.train import main
from lm.training.job import load_corpus, training_batches

THINGS, COLOURS = ["lamp", "river", "wagon"], ["red", "green", "blue"]


def write_chats(path, pairs):
    chats = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats), encoding="utf-8")
    return path


def painting(count, seed):
    rng = random.Random(seed)
    picks = [(rng.choice(THINGS), rng.randrange(1000), rng.choice(COLOURS)) for _ in range(count)]
    return [(f"Paint {thing} {number} {colour}", f"{colour} 色.") for thing, number, colour in picks]


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    text, held_out = (write_chats(folder / f"{n}.jsonl", painting(n, n)) for n in (200, 12))
    sizes = "train.steps=90", "train.batch_size=8", "train.eval_every=5", "model.context=32", "model.dropout=0"
    return [
        *SMALL,
        *sizes,
        f"data.path={text}",
        f"data.val_path={held_out}",
        f"run.root={folder}",
        "loss.ignore_roles=[user]",
    ]


@pytest.fixture(scope="module")
def run(masked):
    return train(*masked)


def test_the_trained_score_is_the_plain_formula_on_the_answers(run, capsys):
    model, ids, kept = lm.load(run.checkpoint("last")), [], []
    for question, answer in painting(12, 12):
        asked, answered = (model.tokenizer.encode_chat([turn]) for turn in (("user", question), ("assistant", answer)))
        ids += [model.tokenizer.eod_id, *asked, *answered]
        kept += [True] + [False] * len(asked) + [True] * len(answered)
    pairs = zip(torch.tensor(ids[:-1]).split(32), torch.tensor(ids[1:]).split(32), strict=True)
    losses = torch.cat([F.cross_entropy(model.logits(inputs), targets, reduction="none") for inputs, targets in pairs])
    size, result = sum(len(answer.encode()) for _, answer in painting(12, 12)), run.result()
    assert result.val_bytes_trained == size
    assert result.val_loss_trained == pytest.approx(losses[kept[1:]].mean().item(), rel=1e-4)
    assert result.val_bpb_trained == pytest.approx(losses[kept[1:]].sum().item() / math.log(2) / size, rel=1e-4)
    assert result.val_loss == pytest.approx(losses.mean().item(), rel=1e-5)

    capsys.readouterr()
    lm_command(["eval", str(run.checkpoint("last")), "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["bpb"], figures["bpb_trained"]) == pytest.approx((result.val_bpb, result.val_bpb_trained), rel=1e-4)


def test_the_best_checkpoint_and_the_advice_follow_the_answers(run, masked, capsys):
    result, rows = run.result(), [row for row in run.metrics() if "val/bpb" in row]
    assert result.best_val_bpb == min(row["val/bpb"] for row in rows) < 0.9 * result.val_bpb  # this would mislead
    best = min(rows, key=lambda row: row["val/bpb_trained"])
    assert load_checkpoint(run.checkpoint("best"))["tally"]["step"] == best["step"]
    assert result.best_val_bpb_trained == best["val/bpb_trained"]
    model = lm.load(run.checkpoint("best"))
    for thing, colour in itertools.product(THINGS, COLOURS):
        reply = model.chat([{"role": "user", "content": f"Paint {thing} 7 {colour}"}], temperature=0)
        assert "".join(reply) == f"{colour} 色."
    capsys.readouterr()
    main(list(masked))
    shown = capsys.readouterr()
    assert f"{result.val_bpb_trained:.4f} bits per byte on the trained tokens" in shown.out
    question, answer = painting(12, 12)[0]
    assert f"  > {question}\n  Real:  {answer}\n  Model: {answer}\n" in shown.out
    assert f"scored best: {result.best_val_bpb_trained:.4f}" in shown.out


def test_a_rate_trial_is_judged_on_the_answers(run, masked):
    assert trial_score(job_of(*masked), frozenset({("role", "user")})) == run.result().val_bpb_trained


def test_no_masked_token_counts_wherever_a_trials_text_begins(masked):
    corpus = load_corpus(config_of(*masked))
    whole = trained_in_validation(corpus, [], ["user"]).flags
    for start in range(1, 40):
        scored = Scored.all_of(corpus.val_scored.sizes[start:])
        cut = trained_tokens(corpus.val[start:], corpus.tokenizer, [], ["user"], [], scored).flags
        assert not (cut & ~whole[start:]).any()
        assert np.array_equal(cut[40:], whole[start + 40 :])


def test_a_turn_marked_as_bad_is_neither_trained_on_nor_in_the_trained_score(small):
    turns = [("user", "Hello", 1), ("assistant", "ZZZ", 0), ("user", "Again", 1), ("assistant", "Good", 1)]
    chats = (
        [{"role": role, "content": f"{text} {number}", "weight": weight} for role, text, weight in turns]
        for number in range(10, 70)
    )
    Path("marked.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    config = config_of(*small, "data.path=marked.jsonl", "train.batch_size=200", "loss.ignore_roles=[human]")
    corpus = load_corpus(config)
    inputs, targets = training_batches(config, corpus).batch(0)
    seen, taught = (corpus.tokenizer.decode(ids[ids >= 0]) for ids in (inputs, targets))
    assert ("ZZZ" in seen, "ZZZ" in taught, "Hello" in taught, "Good" in taught) == (True, False, False, True)
    share = trained_in_validation(corpus, [], []).bytes / corpus.val_bytes
    assert share == pytest.approx(1 - len("ZZZ 10") / len("Hello 10ZZZ 10Again 10Good 10"))


def test_a_step_without_a_trained_token_logs_no_loss_and_is_warned_of(small, capsys):
    rng = random.Random(0)
    questions = [(" ".join(rng.choices(THINGS + COLOURS, k=200)), "Yes.") for _ in range(10)]
    write_chats(Path("long.jsonl"), questions)
    stopping = "callbacks=early_stopping", "callbacks.early_stopping.monitor=val/bpb"
    train(*small, *stopping, "data.path=long.jsonl", "loss.ignore_roles=[user]", "train.steps=12", "train.batch_size=8")
    losses = [row.get("train/loss") for row in runs_in("runs/default")[0].metrics()]
    assert None in losses
    assert 0 not in losses
    assert any(losses)
    warnings = capsys.readouterr().err
    assert "fill the context of 16 tokens" in warnings
    assert "monitor=val/score" in warnings


def test_a_run_can_be_scored_afterwards_as_if_it_had_masked_otherwise(masked, run, capsys):
    result, asked = run.result(), frozenset({("role", "user")})
    assert result.scores_without(asked) == pytest.approx(result.scores())
    assert result.scores_without(frozenset()).final == pytest.approx(result.val_bpb)
    assert result.scores_without(frozenset({("symbol", "<url>")})) is None

    unmasked = train(*masked, "loss.ignore_roles=[]", "train.steps=4", "tokenizer.symbols=[Paint,色]")
    symbol = train(*masked, "train.steps=4", "tokenizer.symbols=[Paint,色]", "loss.ignore_symbols=[色]").result()
    assert symbol.scores_without(asked | {("symbol", "色")}) == pytest.approx(symbol.scores())
    capsys.readouterr()
    lm_command(["eval", str(unmasked.path), "--ignore-roles", "user", "--json"])
    on_answers = json.loads(capsys.readouterr().out)["bpb_trained"]
    assert unmasked.result().scores_without(asked).best == pytest.approx(on_answers)
