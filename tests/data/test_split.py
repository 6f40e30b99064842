"""No text that a model has trained on is ever scored."""

import json
import random
import shutil

import numpy as np
import pytest
from helpers import config_of, train

import lm
from lm import cli
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import prepare
from lm.data.reading.passages import by_document
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import by_content, split_text
from lm.train import main
from lm.training.job import load_corpus


def sides(path, **settings):
    """The words on each side."""
    data = DataConfig(path=path, **settings)
    split = split_text(data, [Reader(find_source("data.path", path), data)])
    texts = (
        ["".join(p.text for p in document) for document in by_document(part(""))] for part in (split.train, split.val)
    )
    return [{word for text in side for word in text.split() if word[0] + word[-1] == "<>"} for side in texts]


def document(name, words):
    return " ".join(f"<{name}.{number}>" for number in range(words))


@pytest.mark.parametrize("seed", range(12))
def test_growing_reordering_and_copying_never_move_training_text_into_validation(seed, write, monkeypatch):
    """Unless the documents are so few that the share would be missed."""
    for name, size in {"MOST_BYTES": 3_000, "HUGE_BYTES": 6_000, "FLOOR_BYTES": 500, "SHORT_BYTES": 1_000}.items():
        monkeypatch.setattr(f"{by_content.__module__}.{name}", size)
    rng = random.Random(seed)
    settings = [{}, {"val_fraction": 0.1}, {"split": "documents"}][seed % 3]
    lengths = [5, 30, 150, 900] if "split" in settings else rng.choice([[5], [3, 20]])
    texts, trained = [], set()
    for generation in range(5):
        count = 6 + rng.randrange(4**generation) + 1000 * (not texts and "split" not in settings)
        texts += [document(f"{seed}.{generation}.{n}", rng.choice(lengths)) for n in range(count)]
        texts += rng.choices(texts, k=rng.randrange(5))
        rng.shuffle(texts)
        training, validation = sides(write("a.jsonl", [{"text": text} for text in texts]), **settings)
        trained |= training
        assert training
        assert validation
        assert not trained & validation


def held_out_share(path, **settings):
    data = DataConfig(path=path, **settings)
    split = split_text(data, [Reader(find_source("data.path", path), data)])
    return sum(len(passage.text) for passage in split.val("")) / split.total_bytes


def test_two_files_of_60_and_59_kb_give_a_twentieth_whatever_their_ranks(write, tmp_path):
    for seed in range(60):
        for size in 60, 59:
            write(f"{size}.txt", f"{seed:04} text " * size * 100)
        assert held_out_share(str(tmp_path)) == pytest.approx(0.05, abs=0.001)


@pytest.mark.parametrize("seed", range(60))
def test_the_share_stays_near_what_was_asked_however_few_the_documents(seed, write):
    rng = random.Random(seed)
    sizes = rng.choices(rng.choice([[300], [3000], [20_000], [100, 3000, 50_000]]), k=rng.choice([2, 3, 5, 12, 40]))
    texts = [f"{seed} {number} ".ljust(size, "x") for number, size in enumerate(sizes)]
    texts += texts[: rng.randrange(3)]
    asked = rng.choice([None, 0.02, 0.1, 0.3])
    share = held_out_share(write("a.jsonl", [{"text": text} for text in texts]), val_fraction=asked)
    assert 0.49 < share / (asked or min(0.2, max(0.05, 5000 / len("".join(texts))))) < 1.55


def test_copies_stay_together_whatever_their_case_and_spacing(prose, write):
    texts = [prose(30, seed) for seed in range(300)]
    copies = [text.upper().replace(" ", " \n") for text in texts]
    corpus = prepare(DataConfig(path=write("a.jsonl", texts + copies + texts)), TokenizerConfig(vocab_size=400))
    held_out = corpus.tokenizer.decode(corpus.val)
    assert {held_out.count(text) + held_out.count(copy) for text, copy in zip(texts, copies, strict=True)} == {0, 3}
    assert corpus.summary.left_out == 0


@pytest.mark.parametrize(("count", "words"), [(200, 30), (1, 6_000), (3, 2_000)])
def test_a_small_text_has_a_floor_of_validation_text(count, words, prose, write):
    data = DataConfig(path=write("a.jsonl", [prose(words, seed) for seed in range(count)]))
    corpus = prepare(data, TokenizerConfig(vocab_size=400))
    assert 4_990 < corpus.val_bytes < corpus.summary.train_bytes


def test_the_speeches_keep_their_validation_text():
    data = DataConfig()
    split = split_text(data, [Reader(find_source("data.path", None), data)])
    assert sum(len(passage.text.encode()) for passage in split.val("")) == 338_757


def chat(number, turns=2):
    return [{"role": "ab"[turn % 2], "content": document(f"{number}.{turn}", 9)} for turn in range(turns)]


def words_of(tokens, corpus):
    text = " ".join(corpus.tokenizer.decode(tokens).replace("><", "> <").split())
    return {word for word in text.split() if word[0] + word[-1] == "<>"}


def continued(small, run, *words):
    corpus = load_corpus(config_of(*small, f"train.init_from={run.path}", *words))
    return words_of(corpus.val[corpus.val_scored.flags], corpus)


def trained_words(run):
    corpus = load_corpus(config_of(f"run.resume={run.path}"))
    return words_of(corpus.train, corpus), words_of(corpus.val, corpus)


@pytest.mark.parametrize("kept_no_history", [False, True])
def test_a_continued_model_is_not_scored_on_what_an_ancestor_trained_on(kept_no_history, small, write, capsys):
    words = *small, "train.steps=2", f"data.path={write('a.jsonl', [chat(n) for n in range(100)])}"
    first = train(*words, "data.hold_out_by=position")
    trained, held_out = trained_words(first)
    if kept_no_history:  # as lm 0.2
        (first.path / "documents.npz").unlink()
    write("a.jsonl", [chat(n) for n in range(130)])
    scored = continued(words, first)
    assert held_out < scored
    assert not trained & scored

    second = train(*words, f"train.init_from={first.path}", f"data.path={write('b.jsonl', chats_between(500, 540))}")
    write("a.jsonl", [chat(n, turns=4) for n in range(130)])  # each has gone on
    shutil.rmtree(first.path)
    assert not trained & continued(words, second)

    capsys.readouterr()
    cli.main(["eval", str(second.path), "--json"])
    assert json.loads(capsys.readouterr().out)["bpb"] == pytest.approx(second.result().best_val_bpb)
    main([f"run.extend={second.path}", "train.steps=3"])


def chats_between(first, last):
    return [chat(n) for n in range(first, last)]


def test_a_growing_text_and_a_val_path_lose_what_was_trained(small, write, monkeypatch):
    words = *small, "train.steps=2", f"data.path={write('a.txt', document('a', 900))}"
    first = train(*words, "data.val_fraction=0.02")
    trained = trained_words(first)[0]
    write("a.txt", document("a", 950))
    scored = continued(words, first)
    assert "<a.949>" in scored
    assert not trained & scored

    val_path = write("v.jsonl", [document("a", 900), document("b", 50)])
    assert not trained & continued(words, first, f"data.val_path={val_path}")

    monkeypatch.setenv("LM_CACHE", "empty")
    with np.load(file := first.path / "documents.npz") as stored:
        of_lm_03 = {name: stored[name] for name in ("trained", "lengths", "held_out")}
    np.savez(file, **of_lm_03)
    assert not trained & continued(words, first, f"data.val_path={val_path}")
    file.unlink()
    with pytest.raises(lm.UserError, match=r"cannot give an honest score.* data\.val_path"):
        continued(words, first)
