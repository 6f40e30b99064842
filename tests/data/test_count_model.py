"""The yardstick against Chen and Goodman's formulas, written with dictionaries."""

import functools
import math
from collections import Counter

import numpy as np
import pytest
from helpers import job_of, train
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.data import count_model
from lm.data.count_model import count_losses, probabilities
from lm.data.masks import trained_in_validation
from lm.training.job import whole_corpus


def kneser_ney(text, vocab_size, order=5):
    def phrases(length):
        return [tuple(text[first : first + length]) for first in range(len(text) - length + 1)]

    counts = {length: Counter(phrase[1:] for phrase in set(phrases(length + 1))) for length in range(1, order)}
    counts[order] = Counter(phrases(order))

    @functools.cache
    def discounts(length):
        n = Counter(counts[length].values())
        if all(n[count] for count in (1, 2, 3, 4)):
            y = n[1] / (n[1] + 2 * n[2])
            found = [0, 1 - 2 * y * n[2] / n[1], 2 - 3 * y * n[3] / n[2], 3 - 4 * y * n[4] / n[3]]
            if min(found[1:]) > 0:
                return found
        return [0, 0.5, 1, 1.5]

    def chance(start, token):
        shorter = chance(start[1:], token) if start else 1 / vocab_size
        followers = {phrase[-1]: count for phrase, count in counts[len(start) + 1].items() if phrase[:-1] == start}
        if not followers:
            return shorter
        cuts = discounts(len(start) + 1)
        own = followers.get(token, 0)
        given_up = sum(cuts[min(count, 3)] for count in followers.values())
        return (own - cuts[min(own, 3)] + given_up * shorter) / sum(followers.values())

    return lambda val: [chance(tuple(val[max(0, end + 1 - order) : end]), val[end]) for end in range(len(val))]


def test_it_is_the_published_formula():
    rng = np.random.default_rng(0)
    words = [rng.integers(0, 200, rng.integers(1, 5)).tolist() for _ in range(400)]
    text = [token for word in rng.zipf(1.3, 2000) % 400 for token in words[word]]
    expected = kneser_ney(text[150:], 210)(text[:150])
    np.testing.assert_allclose(probabilities(np.array(text[150:]), np.array(text[:150]), 210), expected)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.lists(st.integers(0, 4), max_size=6))
def test_any_text_gives_probabilities_that_sum_to_1(text, start):
    last = [probabilities(np.array(text), np.array([*start, token]), 5)[-1] for token in range(5)]
    assert sum(last) == pytest.approx(1)
    assert last[0] == pytest.approx(kneser_ney(text, 5)([*start, 0])[-1])


@pytest.mark.real("figures")
def test_a_run_and_its_report_show_it_also_on_the_trained_tokens(small, capsys):
    words = *small, "tokenizer.symbols=[<url>]", "loss.ignore_symbols=[<url>]"
    result = train(*words).result()
    corpus = whole_corpus(job_of(*words))
    bits = -np.log2(probabilities(corpus.train, corpus.val, corpus.tokenizer.vocab_size))
    trained = trained_in_validation(corpus, ["<url>"], [])
    assert result.counts_bpb == pytest.approx(bits[1:].sum() / corpus.val_bytes)
    assert result.counts_bpb_trained == pytest.approx(bits[trained.flags].sum() / trained.bytes)
    sentence = f"baseline, fitted to the training text, scores {result.counts_bpb_trained:.4f}, so this model is"
    assert sentence in capsys.readouterr().out
    report = lm.report("runs/default")
    assert sentence in (report.folder / "report.html").read_text(encoding="utf-8")
    assert "n-gram baseline" in (report.folder / "report-figures/curves.svg").read_text(encoding="utf-8")


def test_it_is_counted_once_and_again_if_that_is_damaged(small, monkeypatch):
    corpus = whole_corpus(job_of(*small, "tokenizer.vocab_size=333"))
    first = count_losses(corpus)
    with monkeypatch.context() as patch:
        patch.setattr(count_model, "probabilities", None)
        assert np.array_equal(count_losses(corpus), first)
    [file] = corpus.folder.glob(".counts-*")
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert np.array_equal(count_losses(corpus), first)


def test_of_a_long_text_it_counts_a_part_and_says_so(small, monkeypatch, capsys):
    for module in "lm.data.count_model", "lm.training.fit":
        monkeypatch.setattr(f"{module}.MOST_TOKENS", 500)
    result = train(*small, "tokenizer.vocab_size=334").result()
    assert math.isfinite(result.counts_bpb)
    assert f"fitted to the last {result.counts_share:.0%} of the training text" in capsys.readouterr().out
