"""ideas.counts and ideas.recent, and the mixer that weighs their votes."""

import json
import math
import re
import signal
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import job_of, losses_of, same_weights, small_model, train, weights_of, write_documents
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import lm
from lm.cli import main as command
from lm.ideas.checks.examine import examine
from lm.ideas.library.counts import LOW, Counts
from lm.ideas.library.recent import Recent
from lm.inference.generation import generate_ids
from lm.inference.sampling import Sampling
from lm.inference.scoring import losses_by_token, windows
from lm.model.config import ModelConfig
from lm.model.mixer import Mixer
from lm.training.job import planned_corpus, whole_corpus

BOTH = "ideas.counts=true", "ideas.recent=true", "model.memory=40"
TEXTS = st.lists(st.integers(0, 4), min_size=1, max_size=120).map(lambda tokens: [0, *tokens])


def counted(*texts, weights=None, longest=4, forget_rare=True):
    counts = Counts(0, longest, forget_rare)
    for text in texts:
        counts.read_text(torch.tensor(text), torch.ones(len(text)) if weights is None else torch.tensor(weights))
    return counts


def votes_after(voter, ids):
    tokens, votes, _ = voter(lm.Past(torch.tensor([ids]), torch.ones(1, len(ids), 2), 1))
    found = [Counter() for _ in votes[0, 0]]
    for tally, some, amounts in zip(found, tokens.expand_as(votes)[0, 0].tolist(), votes[0, 0].tolist(), strict=True):
        for token, amount in zip(some, amounts, strict=True):
            tally[token] += amount
    return [dict(+tally) for tally in found]


def plain_votes(text, ids, longest=4):
    """From dictionaries of phrases."""
    documents = np.cumsum(np.equal(text, 0))
    sources, earlier = defaultdict(set), defaultdict(set)
    for end in range(len(text)):
        for first in range(max(0, end + 1 - longest), end):
            if documents[first] == documents[end - 1]:
                phrase = tuple(text[first : end + 1])
                sources[phrase].add(documents[end] if documents[-1] > 1 else end)
                extends = len(phrase) < longest and text[first] != 0
                earlier[phrase].add(("token", text[first - 1]) if extends else end)
    kept = [phrase for phrase in sources if len(phrase) == 2 or len(sources[phrase]) > 1]
    return [
        {phrase[-1]: len(earlier[phrase]) - 0.75 for phrase in kept if phrase[:-1] == tuple(ids[-n:]) and len(ids) >= n}
        for n in range(1, longest)
    ]


@given(TEXTS, st.booleans(), st.lists(st.integers(0, 4), min_size=1, max_size=5))
@settings(max_examples=150)
def test_the_counts_are_those_of_a_plain_dictionary(text, one_document, ids):
    text = [0, *(token or 1 for token in text)] if one_document else text
    assert votes_after(counted(text), ids) == plain_votes(text, ids)


def test_nothing_is_stored_of_a_phrase_that_one_document_has_however_often():
    secret = [7, 8, 9, 10] * 5
    counts = counted([0, *secret, 0, 1, 2, 0, 3, 4])
    pairs = {(0, 7), (7, 8), (8, 9), (9, 10), (10, 7), (10, 0), (0, 1), (1, 2), (2, 0), (0, 3), (3, 4)}
    assert len(counts.keys) - 1 == len(pairs) + len({first for first, _ in pairs})
    assert votes_after(counted([0, *secret, 0, 1], forget_rare=False), [7, 8, 9])[2] == {10: 4.25}


def test_masked_tokens_are_not_counted_and_later_text_is_added():
    assert votes_after(counted([0, 1, 2, 3, 1, 4], weights=[1, 1, 0, 1, 1, 1]), [1])[0] == {4: 0.25}
    assert votes_after(counted([0, 1, 2], [0, 1, 2, 1, 3]), [1])[0] == {2: 1.25, 3: 0.25}


def test_a_common_start_keeps_its_commonest_followers():
    text = [token for follower in range(2, 400) for token in (1, follower)] + [1, 399] * 3
    counts = counted(text, longest=2)
    [votes] = votes_after(counts, [1])
    assert (len(votes), votes[399]) == (256, 3.25)
    assert counts.counts[counts.keys & LOW == 0].max() == 401


def test_recent_votes_for_what_followed_in_this_document_alone():
    near = {age: pytest.approx((1 + age / 30) ** -0.5) for age in (5, 8)}
    alike, one, two = votes_after(Recent(0, 6.0), [0, 1, 2, 9, 0, 1, 2, 3, 4, 2, 5, 6, 7, 1, 2])
    assert (set(alike), one, two) == ({1, 2, 3, 4, 5, 6}, {3: near[8], 5: near[5]}, {3: near[8]})
    assert votes_after(Recent(0, 6.0), [-1, -1, 2, 3, 4, 5, 2]) == votes_after(Recent(0, 6.0), [2, 3, 4, 5, 2])


@pytest.mark.parametrize("stutter", [[7], [7, 8]])
def test_recent_does_not_keep_a_stutter_going(stutter):
    assert votes_after(Recent(0, 6.0), [1, *stutter * 10])[1:] == [{}, {}]


def mixing_model(ideas, text, seed=0, **shape):
    model = ideas("counts", "recent").applied_to(small_model(memory=40, **shape)).eval()
    for read in model.readers():
        read(torch.tensor(text), torch.ones(len(text)))
    gate = model.hooks.mixer.gate
    gate.copy_(torch.randn(gate.shape, generator=torch.Generator().manual_seed(seed)) / 3)
    return model


@torch.no_grad()
def test_the_probabilities_sum_to_1_whatever_the_text_and_the_weights(ideas):
    @given(TEXTS, TEXTS, st.integers(0, 99))
    @settings(max_examples=30)
    def check(text, ids, seed):
        total = mixing_model(ideas, text, seed)(torch.tensor([ids[:40]])).exp().sum(2)
        torch.testing.assert_close(total, torch.ones_like(total))

    check()


@pytest.mark.parametrize("members", [1, 2])
def test_generation_agrees_with_scoring_also_in_padded_rows(ideas, members):
    text = np.random.default_rng(0).integers(0, 8, 400).tolist()
    model = mixing_model(ideas, text, members=members)
    prompts = [text[5:25], text[40:43]]
    for prompt, new in zip(prompts, generate_ids(model, prompts, Sampling(18, temperature=0)), strict=True):
        tokens = np.array(prompt + new)
        with torch.no_grad():
            whole = model(torch.tensor(tokens[None, :-1]))[0]
        assert whole.argmax(1)[len(prompt) - 1 :].tolist() == new
        nats = losses_by_token(model, tokens, windows(len(tokens), 40))
        np.testing.assert_allclose(nats[1:], -whole[range(len(whole)), tokens[1:]], atol=1e-4)


def test_the_manuals_voter_trains(small):
    manual = (Path(__file__).parents[3] / "docs/ideas.md").read_text(encoding="utf-8")
    Path("echo.py").write_text(re.search(r"# echo.py\n.*?(?=```)", manual, re.DOTALL)[0], encoding="utf-8")
    run = train(*small, "plugins=echo.py", "ideas.echo=true")
    assert weights_of(run)["hooks.mixer.gate"][:-1].any()


def test_fitting_finds_the_shares_that_the_tokens_were_drawn_by():
    mixer = Mixer()
    mixer.add(torch.nn.Identity(), sets=1)
    generator = torch.Generator().manual_seed(0)
    clues = torch.randn(20_000, len(mixer.gate) - 1, generator=generator) * 2 + 1
    by_the_votes = torch.rand(len(clues), generator=generator) < (clues[:, 0] - 2).sigmoid()
    mixer.fit(clues, torch.ones(len(clues), 1), torch.stack((~by_the_votes, by_the_votes), 1).float())
    assert mixer.gate[:, 0].tolist() == pytest.approx([1, 0, 0, 0, 0, math.log(2) - 2], abs=0.1)


@pytest.mark.parametrize(
    ("votes", "words"),
    [
        ("past.ids.roll(-1, 1)[:, -past.time :, None, None], ones, ones[..., 0]", "see later tokens"),
        ("past.ids, past.ids", "must return tokens, votes and evidence"),
        ("ones.long(), 0 * ones, ones[..., 0]", "casts no vote"),
        ("ones.long(), -ones, ones[..., 0]", "negative"),
    ],
)
def test_a_voter_that_cheats_or_slips_is_refused(ideas, votes, words):
    body = f"def vote(past):\n    ones = torch.ones(len(past.ids), past.time, 1, 1)\n    return {votes}\n"
    with pytest.raises(lm.UserError, match=words):
        examine(ModelConfig(n_layers=1, d_model=16, context=12), 50, 0, ideas(mine=body + "model.mix_in(vote, 1)"))


def test_they_help_and_the_model_is_resumed_loaded_and_exported_whole(small, in_step, capsys):
    run = train(*small, *BOTH)
    assert run.result().val_bpb < 0.8 * train(*small).result().val_bpb

    in_step(5, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit):
        train(*small, *BOTH, "run.name=stopped")
    resumed = train(*small, *BOTH, "run.name=stopped")
    assert same_weights(run, resumed)
    assert losses_of(run) == losses_of(resumed)

    capsys.readouterr()
    command(["eval", str(run.path)])
    assert f"{run.result().best_val_bpb:.4f}" in capsys.readouterr().out

    command(["export", str(run.path), "--to", "hf", "--out", "out"])
    ours = lm.load(run.path).model
    ids = torch.tensor(planned_corpus(job_of(*small, *BOTH)).val[None, :40].astype(np.int64))
    theirs = AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
    with torch.no_grad():
        torch.testing.assert_close(theirs(ids).logits, ours(ids))
    new = theirs.generate(ids[:, :20], max_new_tokens=8, min_new_tokens=8, do_sample=False)[0, 20:].tolist()
    assert [new] == generate_ids(ours, ids[:, :20].tolist(), Sampling(8, temperature=0))


def test_no_weight_or_count_comes_from_the_validation_text(small, tmp_path):
    runs = []
    for name in "cat", "dog":
        (tmp_path / f"{name}.txt").write_text(f"the {name} sees rain.\n" * 20, encoding="utf-8")
        runs.append(train(*small, *BOTH, f"data.val_path={name}.txt", "train.eval_every=8"))
    assert same_weights(*runs)
    job = job_of(*small, *BOTH)
    parts = planned_corpus(job)
    assert parts.aside[0] == parts.tokenizer.eod_id
    assert Counter([*parts.train, *parts.aside]) == Counter(whole_corpus(job).train.tolist())


def test_fine_tuning_starts_at_the_models_own_score_and_adds_to_its_counts(small, tmp_path):
    (tmp_path / "val.txt").write_text("my neighbour likes bread 7.\n" * 20, encoding="utf-8")
    first = train(*small, *BOTH, "data.val_path=val.txt")
    (tmp_path / "more").mkdir()
    more = f"data.path={write_documents(tmp_path / 'more', 40)}", "data.val_path=val.txt"
    tuned = train(f"train.init_from={first.path}", *more, "train.steps=2", "wandb.mode=disabled")
    assert tuned.metrics()[0]["val/bpb"] == pytest.approx(first.result().best_val_bpb)
    before, after = (weights_of(run)["hooks.mixer.voters.0.counts"].sum() for run in (first, tuned))
    assert after > 1.8 * before

    chat = {"messages": [{"role": "Ann", "content": "a dog sees 海"}, {"role": "Bo", "content": "the cat likes rain"}]}
    (tmp_path / "chats.jsonl").write_text(f"{json.dumps(chat)}\n" * 40, encoding="utf-8")
    chats = "data.path=chats.jsonl", "data.val_path=val.txt"
    model = lm.load(train(f"train.init_from={first.path}", *chats, "train.steps=2", "wandb.mode=disabled").path)
    assert "".join(model.chat(chat["messages"][:1], role="Bo", temperature=0)) == "the cat likes rain"
