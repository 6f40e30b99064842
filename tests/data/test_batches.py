from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm.data.batches import TrainingBatches
from lm.errors import UserError
from lm.ops import IGNORE


def counting(corpus, length):
    """A corpus in which each token is its own position."""
    return replace(corpus, train=np.arange(length, dtype=np.uint16))


@given(length=st.integers(1, 200), context=st.integers(1, 40), batch_size=st.integers(1, 9), seed=st.integers(0, 9))
def test_each_pass_has_every_token_as_a_target(chat_corpus, length, context, batch_size, seed):
    batches = TrainingBatches(counting(chat_corpus, length), context, batch_size, seed)
    size = batches.tokens_per_pass
    steps = [batches.batch(step) for step in range(2 * size // (context * batch_size) + 1)]
    for inputs, targets in steps:
        assert inputs.shape == targets.shape == (batch_size, context)
        assert inputs.dtype == targets.dtype == np.int64
        assert np.array_equal(targets, (inputs + 1) % length)
    stream = np.concatenate([targets.ravel() for _, targets in steps])
    assert length <= size < length + context
    assert set(stream[:size]) == set(stream[size : 2 * size]) == set(range(length))


def test_order_and_cuts_change_with_the_pass_and_the_seed(chat_corpus):
    corpus = counting(chat_corpus, 6400)
    starts = [TrainingBatches(corpus, 64, 100, seed).batch(step)[0][:, 0] for seed in (0, 1) for step in (0, 1)]
    assert len({tuple(one // 64) for one in starts}) == 4
    assert len({one[0] % 64 for one in starts}) > 1


def test_a_batch_depends_only_on_its_step(chat_corpus):
    batches = TrainingBatches(chat_corpus, 64, 8, seed=0)
    in_order = [batches.batch(step) for step in range(60)]
    for step in (59, 0, 31):
        assert np.array_equal(TrainingBatches(chat_corpus, 64, 8, seed=0).batch(step), in_order[step])


@pytest.mark.parametrize("length", [None, 5])
def test_ignored_symbols_and_turns_are_masked_wherever_a_window_starts(chat_corpus, length):
    tokenizer, corpus = chat_corpus.tokenizer, replace(chat_corpus, train=chat_corpus.train[:length])
    expected, in_user_turn = [], False
    for token in corpus.train.tolist():
        in_user_turn |= token == tokenizer.role_id("user")
        expected.append(IGNORE if in_user_turn or token == tokenizer.token_id("<url>") else token)
        in_user_turn &= token != tokenizer.end_of_turn_id
    positions = TrainingBatches(counting(corpus, len(corpus.train)), 16, 500, 0).batch(0)
    inputs, targets = TrainingBatches(corpus, 16, 500, 0, ["<url>"], ["user"]).batch(0)
    assert np.array_equal(inputs, corpus.train[positions[0]])
    assert np.array_equal(targets, np.array(expected)[positions[1]])


def test_unknown_symbols_and_roles_are_refused_with_the_choices(chat_corpus):
    with pytest.raises(UserError, match=r"loss\.ignore_symbols=.*<url>, \[a b\]"):
        TrainingBatches(chat_corpus, 8, 1, 0, ignore_symbols=["<img>"])
    with pytest.raises(UserError, match=r"loss\.ignore_roles=.*user, Dr\. Ω"):
        TrainingBatches(chat_corpus, 8, 1, 0, ignore_roles=["bot"])
    with pytest.raises(UserError, match="nothing to learn"):
        TrainingBatches(chat_corpus, 8, 1, 0, ignore_roles=["user", "Dr. Ω"])
