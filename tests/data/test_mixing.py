"""Several sources in data.path: their shares of the batches, their validation text and their scores."""

import math
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
from helpers import config_of, losses_of, runs_in, same_weights, train
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.data.batches import TrainingBatches
from lm.data.config import FRESH_PARTS, DataConfig, TokenizerConfig, source_names
from lm.data.corpus import prepare
from lm.data.token_streams import by_source
from lm.errors import UserError
from lm.train import main

BYTES = TokenizerConfig(type="char")


@pytest.fixture
def paths(write, prose):
    """The small one is a log in capitals. Logs are read after all other files."""
    rows = [{"speaker": "AB"[n % 2], "text": prose(8, n).upper(), "time": 1.7e9 + n // 4 * 1e5} for n in range(120)]
    return [write("small.jsonl", rows), write("large.jsonl", [{"text": prose(40, -n)} for n in range(1, 500)])]


def texts(corpus, tokens, sizes):
    return [b"".join(map(corpus.tokenizer.token_bytes, part.tolist())).decode() for part in by_source(tokens, sizes)]


def are_apart(small, large):
    return small.isupper() and large.islower()


@given(
    sources=st.lists(st.tuples(st.integers(1, 90), st.sampled_from([0, 0.1, 1, 3, 7])), min_size=1, max_size=4),
    batch_size=st.integers(1, 5),
)
def test_each_source_gets_its_share_and_makes_whole_passes(chat_corpus, sources, batch_size):
    sizes, weights = map(np.array, zip(*sources, (5, 1), strict=True))
    shares = weights / weights.sum()
    corpus = replace(chat_corpus, train=np.arange(sizes.sum()), train_sizes=sizes, shares=shares.tolist())
    batches = TrainingBatches(corpus, 8, batch_size, seed=0)
    targets = np.concatenate([batches.batch(step)[1] for step in range(40)])
    assert np.array_equal(TrainingBatches(corpus, 8, batch_size, seed=0).batch(39)[1], targets[-batch_size:])
    owners = sizes.cumsum().searchsorted(targets, "right")
    assert (owners == owners[:, :1]).all()
    for source, (size, share) in enumerate(zip(sizes, shares, strict=True)):
        is_its = owners[:, 0] == source
        assert abs(is_its.cumsum() - share * np.arange(1, len(targets) + 1)).max() <= len(sizes)
        assert share or not is_its.any()
        first_pass = targets[is_its][: math.ceil(size / 8)]
        assert first_pass.size < size or len(np.unique(first_pass)) == size


def test_each_source_has_the_validation_text_that_it_has_alone_whatever_the_weights(paths):
    plain, *others = (prepare(DataConfig(paths, weights), BYTES) for weights in (None, [3, 1], [1, 0]))
    alone = [prepare(DataConfig(path), BYTES) for path in paths]
    assert texts(plain, plain.val, plain.val_sizes) == [texts(each, each.val, each.val_sizes)[0] for each in alone]
    for other in others:
        assert other.tokenizer.fingerprint == plain.tokenizer.fingerprint
        assert other.val_fingerprint == plain.val_fingerprint
        assert other.fingerprint != plain.fingerprint
    assert others[1].train.tolist() == plain.train[: plain.train_sizes[0]].tolist()
    assert prepare(DataConfig(paths, [0, 1]), BYTES).summary.roles == [] != plain.summary.roles


@pytest.mark.parametrize("settings", [{}, {"max_tokens": 30_000}, {"thin_to": 30_000}, {"fresh_part": FRESH_PARTS - 1}])
def test_whatever_takes_text_out_takes_it_from_each_source(paths, settings):
    whole = prepare(DataConfig(paths, [1, 1]), BYTES)
    corpus = prepare(DataConfig(paths, [1, 1], **settings), BYTES)
    assert corpus.train_sizes / len(corpus.train) == pytest.approx(whole.train_sizes / len(whole.train), rel=0.05)
    for each in corpus, corpus.for_trials(), corpus.with_text_aside():
        assert (each.train_sizes.sum(), each.val_sizes.sum()) == (len(each.train), len(each.val))
        assert are_apart(*texts(each, each.train, each.train_sizes))
        assert are_apart(*texts(each, each.val, each.val_sizes))


@pytest.mark.parametrize("weights", ["[1]", "[1,2,3]", "[0,0]", "[1,-0.5]", "[1,nan]", "[1,inf]", "[]"])
def test_weights_that_are_no_shares_are_refused(weights):
    with pytest.raises(UserError, match=r"data\.weights=.* is not valid"):
        config_of("data.path=[a,b]", f"data.weights={weights}")


def test_a_source_without_text_of_its_own_can_have_no_weight(paths):
    twice = [paths[1], paths[1], paths[0]]
    assert prepare(DataConfig(twice, [1, 0, 1], fresh_part=0), BYTES).for_trials().train_sizes[1] == 0
    with pytest.raises(UserError, match=r"large\.jsonl adds no training text"):
        prepare(DataConfig(twice, [1, 1, 1]), BYTES)


def test_sources_are_named_by_what_tells_them_apart():
    assert source_names(["/home/me/a.txt", "/home/me/chats"]) == ["a.txt", "chats"]
    assert source_names(["/data/en/*.txt", "/data/ja/*.txt"]) == ["en/*.txt", "ja/*.txt"]
    url = "https://hidden-11111111@example.org/hidden-22222222?token=hidden-33333333"
    assert source_names([url, "/home/me/a.txt"]) == ["example.org", "a.txt"]
    assert source_names([url, url.replace("2", "4")]) == ["url1/example.org", "url2/example.org"]


def test_a_score_is_not_reused_under_the_name_that_its_source_used_to_have(small, paths, tmp_path):
    first = train(*small, f"data.path=[{','.join(paths)}]", "train.steps=2")
    renamed = shutil.move(paths[0], tmp_path / "chat.jsonl")
    second = train(*small, f"data.path=[{renamed},{paths[1]}]", "train.steps=2")
    scores = first.result().val_bpb_by_source
    assert second.result().val_bpb_by_source == {
        "chat.jsonl": scores["small.jsonl"],
        "large.jsonl": scores["large.jsonl"],
    }


def test_a_sweep_over_the_weights_scores_each_source(small, paths, capsys):
    main(["-m", *small, f"data.path=[{','.join(paths)}]", "data.weights=[1,0],[1,3]", "train.steps=40"])
    printed = capsys.readouterr()
    only_small, mixed = sorted(runs_in("runs/default"), key=lambda run: run.config()["data"]["weights"])
    sizes = prepare(config_of(*small, f"data.path=[{','.join(paths)}]").data, TokenizerConfig(vocab_size=340))
    assert f"large.jsonl: {0.75 * 40 * 64 / sizes.train_sizes[1]:.2f} passes" in printed.out
    assert printed.err.count("data.weights sets only each source") == 1

    scores = mixed.result().val_bpb_by_source
    assert list(scores) == ["small.jsonl", "large.jsonl"]
    assert scores["large.jsonl"] < only_small.result().val_bpb_by_source["large.jsonl"]
    assert scores["small.jsonl"] > only_small.result().val_bpb_by_source["small.jsonl"]
    held_out = texts(sizes, sizes.val, sizes.val_sizes)
    assert np.average(list(scores.values()), weights=list(map(len, held_out))) == pytest.approx(mixed.result().val_bpb)


def test_a_second_stage_is_kept_though_the_source_that_it_leaves_out_gets_worse(small, paths):
    both = f"data.path=[{','.join(paths)}]"
    first = train(*small, both, "data.weights=[0,1]", "train.steps=40")
    settings = [word for word in small if not word.startswith(("model.", "tokenizer."))]
    second = train(*settings, both, f"train.init_from={first.path}", "data.weights=[1,0]", "optim.lr=0.05")
    before, after = first.result(), second.result()
    assert after.val_bpb > before.val_bpb
    assert after.val_bpb_by_source["small.jsonl"] < before.val_bpb_by_source["small.jsonl"]
    assert after.best_step == after.steps


def test_equal_shares_are_no_comparison(small, paths):
    with pytest.raises(UserError, match="exactly the same runs"):
        lm.sweep(*small, f"data.path=[{','.join(paths)}]", "data.weights=[3,1],[6,2]")


def test_a_stopped_run_with_weights_ends_as_an_unbroken_one(small, paths, in_step):
    arguments = *small, f"data.path=[{','.join(paths)}]", "data.weights=[2,1]", "data.max_tokens=3000", "train.steps=20"
    whole = train(*arguments, "run.name=whole")
    in_step(7, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train(*arguments)
    resumed = train(*arguments)
    assert same_weights(resumed, whole)
    assert losses_of(resumed) == losses_of(whole)
    assert resumed.result().val_bpb_by_source == whole.result().val_bpb_by_source != {}
