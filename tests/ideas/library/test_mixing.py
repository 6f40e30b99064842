"""ideas.counts and ideas.recent, and the mixer that weighs their votes."""

import itertools
import json
import math
import random
import signal
import tracemalloc
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import job_of, losses_of, same_weights, small_model, train, weights_of, write_documents
from hypothesis import given, settings
from hypothesis import strategies as st
from manual.blocks import block_with
from transformers import AutoModelForCausalLM

import lm
from lm.cli import main as command
from lm.ideas.examine import examine
from lm.ideas.library import counts as library
from lm.ideas.library.counts import LOW, Counts
from lm.ideas.library.recent import Recent
from lm.inference.generation import Sampling, generate_ids
from lm.inference.scoring import losses_by_token, windows
from lm.model.config import ModelConfig
from lm.model.mixer import Mixer
from lm.storage.checkpoint import load_checkpoint
from lm.training.job import planned_corpus, whole_corpus

BOTH = "ideas.counts=true", "ideas.recent=true", "model.memory=40"
CODE = [51, 52, 53, 54]
TEXTS = st.lists(st.integers(0, 4), min_size=1, max_size=120).map(lambda tokens: [0, *tokens])


def counted(*texts, weights=None, longest=4, forget_rare=True, **settings):
    counts = Counts(0, longest, forget_rare, **settings)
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


def documents_of(text):
    """The places of each, with its closing token."""
    edges = [place + 1 for place, token in enumerate(text) if token == 0]
    return [range(first, stop) for first, stop in itertools.pairwise([0, *edges, len(text)])]


def plain_votes(text, ids, longest, copy_length, part):
    """From dictionaries of passages and phrases."""
    documents = documents_of(text)
    passages, copied = set(), set()
    for document in sorted(documents, key=lambda places: -len(places) - (places is documents[-1])):
        for end in document:
            places = [max(end - back, document.start) for back in range(copy_length)]
            passage = tuple(text[place] for place in places)
            copied.update(places if passage in passages else ())
            passages.add(passage)
    found = defaultdict(list)
    for document in documents:
        for end in set(document) - copied:
            for first in range(max(0, document.start - 1, end + 1 - longest), end):
                found[tuple(text[first : end + 1])].append((document.start, end))

    def is_kept(phrase):
        return len(phrase) == 2 or any(
            all(one[0] != other[0] or abs(one[1] - other[1]) >= part for one, other in itertools.combinations(three, 2))
            for three in itertools.combinations(found[phrase], 3)
        )

    def source(phrase, start, end):
        longer = text[end - len(phrase)], *phrase
        return longer if (start, end) in found[longer] and is_kept(longer) else (start, (end - start) // part, None)

    kept = [phrase for phrase in list(found) if is_kept(phrase)]
    votes = {phrase: len({source(phrase, *place) for place in found[phrase]}) - 0.75 for phrase in kept}
    return [
        {phrase[-1]: vote for phrase, vote in votes.items() if phrase[:-1] == tuple(ids[-n:]) and len(ids) >= n}
        for n in range(1, longest)
    ]


@pytest.mark.parametrize("seed", range(30))
def test_the_counts_are_those_of_a_plain_dictionary(seed, monkeypatch):
    rng = random.Random(seed)
    part = rng.choice([1, 7, 4096])
    monkeypatch.setattr(library, "PART_TOKENS", part)
    monkeypatch.setattr(library, "SHARD_TOKENS", rng.choice([60, 2**20]))
    text = [0, *rng.choices(range(4), [rng.choice([0, 0.2, 1]), 1, 1, 1], k=rng.randrange(200))]
    counts = counted(text, copy_length=6)
    for ids in [[1], *(rng.choices(range(4), k=3) for _ in range(6))]:
        assert votes_after(counts, ids) == plain_votes(text, ids, 4, 6, part)


def prose(rng, size):
    """Its short phrases recur, and its long ones do not."""
    return rng.choices(range(1, 13), k=size)


def joined(documents):
    return [0, *(token for document in documents for token in (*document, 0))]


def holds(counts, phrase):
    return phrase[-1] in votes_after(counts, phrase[:-1])[len(phrase) - 2]


def long_phrases(counts, text):
    """Those of three tokens that the table has, apart from the ones at a document's edge."""
    text = np.array(text)
    ends, keys = counts.phrase_keys(text, np.arange(len(text)), 3)
    stored = ends[np.isin(keys, counts.keys)]
    return {phrase for end in stored if all(phrase := tuple(text[end - 2 : end + 1]))}


@pytest.mark.parametrize("files", [1, 2, 3])
@pytest.mark.parametrize("parts", [1, 2, 3])
def test_a_long_phrase_needs_three_unlike_parts_in_any_number_of_files(parts, files):
    rng = random.Random(0)
    stretches = [prose(rng, 5000) for _ in range(3)]
    for stretch in stretches[:parts]:
        for place in 20, 50, 80:
            stretch[place:place] = CODE
    documents = [*stretches[: files - 1], list(itertools.chain(*stretches[files - 1 :]))]
    counts = counted(joined(documents))
    assert [holds(counts, CODE[:length]) for length in (2, 3, 4)] == [True, parts == 3, parts == 3]


@pytest.mark.parametrize("seed", range(25))
def test_copies_cuts_reorderings_and_overlaps_add_no_phrase(seed):
    rng = random.Random(seed)
    documents = [prose(rng, rng.randrange(40, 300)) for _ in range(8)] + [[60, 61, 62]]
    for document in documents[:2]:
        document[20:20] = CODE
    text = joined(documents)
    once = counted(text)
    known = long_phrases(once, text)
    assert len(known) > 10

    copies = documents * rng.randrange(1, 5)
    rng.shuffle(copies)
    again = counted(joined(copies))
    assert long_phrases(again, text) == known
    assert votes_after(again, [1, 2, 3]) == votes_after(once, [1, 2, 3])

    cuts = []
    for document in rng.choices(documents[:4], k=rng.randrange(1, 40)):
        first = rng.randrange(len(document) - 10)
        cuts.append(document[first : rng.randrange(first + 10, len(document) + 1)])
    mixed = rng.sample(documents + cuts, len(documents + cuts))
    assert long_phrases(counted(joined(mixed)), text) == known

    windows = [document[first : first + 30] for document in documents for first in range(0, len(document), 5)]
    pasted = list(itertools.chain(*rng.sample(cuts, len(cuts))))
    for files in [window for window in windows if len(window) == 30], [*documents, pasted, pasted[3:]]:
        assert not holds(counted(joined(files)), CODE[:3])


def test_a_note_beside_a_long_text_changes_nothing_else():
    text = prose(random.Random(0), 20_000)
    alone, beside = (counted(joined(files)) for files in ([text], [[60, 61, 62, 63], text]))
    assert len(alone.keys) > 2000
    assert np.isin(alone.keys, beside.keys).all()
    assert len(beside.keys) == len(alone.keys) + 9  # The note has five pairs, of which four have a new start.


def test_phrases_meet_however_far_apart_and_the_table_keeps_to_its_limit(monkeypatch):
    rng = random.Random(0)
    text = [token for _ in range(3) for token in (*CODE, *rng.choices(range(1, 50), k=50_000))]
    whole = counted(text)
    monkeypatch.setattr(library, "SHARD_TOKENS", 4096)
    in_shards = counted(text)
    assert holds(in_shards, CODE)
    assert torch.equal(in_shards.keys, whole.keys)
    assert torch.equal(in_shards.counts, whole.counts)

    monkeypatch.setattr(library, "MOST_ROWS", len(whole.keys) // 5)
    small, tokens, weights = Counts(0, 4, True), torch.tensor(text), torch.ones(len(text))
    tracemalloc.start()
    small.read_text(tokens, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(text) + 200 * library.SHARD_TOKENS + 50 * library.MOST_ROWS
    assert len(small.keys) <= library.MOST_ROWS
    assert torch.equal(small.keys[:-1], whole.keys[whole.counts >= small.counts[:-1].min()])


def test_rare_phrases_are_kept_on_request():
    assert holds(counted([0, *CODE, 0], forget_rare=False), CODE)


def test_masked_tokens_are_not_counted():
    assert votes_after(counted([0, 1, 2, 3, 1, 4], weights=[1, 1, 0, 1, 1, 1]), [1])[0] == {4: 0.25}


def test_text_that_was_counted_before_adds_nothing():
    rng = random.Random(0)
    old, new = ([prose(rng, 200) + CODE, *(prose(rng, 200) for _ in range(5))] for _ in range(2))
    for readings, same_as in ([old, old, old[:3]], old), ([old, old + new], old + new):
        continued, fresh = counted(*map(joined, readings)), counted(joined(same_as))
        assert torch.equal(continued.keys, fresh.keys)
        assert not holds(continued, CODE)
    assert torch.equal(counted(joined(old), joined(old)).counts, counted(joined(old)).counts)
    assert votes_after(counted([0, 1, 2], [0, 1, 3]), [1])[0] == {2: 0.25, 3: 0.25}


def test_a_common_start_keeps_its_commonest_followers():
    documents = [[400 + number, 1, follower] for number, follower in enumerate([*range(2, 400), 399, 399, 399])]
    counts = counted(joined(documents), longest=2)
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
        total = mixing_model(ideas, text, seed).predict(torch.tensor([ids[:40]])).logits().exp().sum(2)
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
            whole = model.predict(torch.tensor(tokens[None, :-1])).logits()[0]
        assert whole.argmax(1)[len(prompt) - 1 :].tolist() == new
        nats = losses_by_token(model, tokens, windows(len(tokens), 40))
        np.testing.assert_allclose(nats[1:], -whole[range(len(whole)), tokens[1:]], atol=1e-4)


@pytest.mark.parametrize("training", [False, True])
def test_forward_gives_hidden_states_whatever_wraps_the_network(ideas, training):
    model = mixing_model(ideas, [0, 1, 2, 3], members=2)
    model.edit_logits(lambda logits: 2 * logits)
    ids = torch.tensor([[1, 2, 3]])
    torch.testing.assert_close(model.train(training)(ids), small_model()(ids))


def test_the_manuals_voter_trains(small):
    Path("echo.py").write_text(block_with("# echo.py"), encoding="utf-8")
    run = train(*small, "plugins=echo.py", "ideas.echo=true")
    assert weights_of(run)["hooks.mixer.gate"][:-1].any()


def test_fitting_finds_the_shares_that_the_tokens_were_drawn_by():
    mixer = Mixer()
    mixer.add(torch.nn.Identity(), sets=1)
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(20_000, len(mixer.gate) - 1, generator=generator) * 2 + 1
    by_the_votes = torch.rand(len(features), generator=generator) < (features[:, 0] - 2).sigmoid()
    mixer.fit(features, torch.ones(len(features), 1), torch.stack((~by_the_votes, by_the_votes), 1).float())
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
        torch.testing.assert_close(theirs(ids).logits, ours.predict(ids).logits())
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
    assert parts.aside.val[0] == parts.tokenizer.eod_id
    assert Counter([*parts.train, *parts.aside.val]) == Counter(whole_corpus(job).train.tolist())


def test_fine_tuning_starts_at_the_models_own_score_and_adds_to_its_counts(small, tmp_path):
    (tmp_path / "val.txt").write_text("my neighbour likes bread 7.\n" * 20, encoding="utf-8")
    first = train(*small, *BOTH, "data.val_path=val.txt")
    (tmp_path / "more").mkdir()
    more = f"data.path={write_documents(tmp_path / 'more', 40)}", "data.val_path=val.txt"
    tuned = train(f"train.init_from={first.path}", *more, "train.steps=2", "wandb.mode=disabled")
    assert tuned.metrics()[0]["val/bpb"] == pytest.approx(first.result().best_val_bpb)
    last = (load_checkpoint(run.checkpoint("last"))["model"] for run in (first, tuned))
    before, after = (weights["hooks.mixer.voters.0.counts"].sum() for weights in last)
    assert before < after < 1.5 * before  # The text has grown by a third.

    answer = {"role": "Bo", "content": "the cat likes rain"}
    rows = [{"messages": [{"role": "Ann", "content": f"{number} dogs see 海"}, answer]} for number in range(40)]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    chats = "data.path=chats.jsonl", "data.val_path=val.txt"
    chatty = train(f"train.init_from={first.path}", *chats, "train.steps=2", "wandb.mode=disabled")
    model = lm.load(chatty.checkpoint("last"))
    assert "".join(model.chat(rows[0]["messages"][:1], role="Bo", temperature=0)) == "the cat likes rain"
