"""A score leaves out the long passages that the model or an ancestor trained on, wherever and however they recur."""

import json
import math
import random
import shutil

import numpy as np
import pytest
from helpers import SMALL, config_of, job_of, train
from sentencepiece import SentencePieceTrainer

import lm
from lm import cli
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import prepare
from lm.data.masks import trained_in_validation
from lm.data.summary import UNKNOWN_PAST
from lm.data.tokenizers.own import read_tokenizer
from lm.inference.scoring import losses_by_token, windows
from lm.model.init import fresh_model
from lm.storage.model_folder import save_model
from lm.training.job import load_corpus, planned_corpus

# Old and new text have different letters, so a decoded token shows which it is.
SCRIPTS = {
    "English": ("abcdefghijkl   ", "mnopqrstuvwx   "),
    "Japanese": ("あいうえおかきくけこ山川", "アイウエオカキクケコ海空"),
    "Russian": ("абвгдежзиклм   ", "нопрстуфхцчш   "),
}
OLD, NEW = SCRIPTS["English"]
TOKENIZER = TokenizerConfig(vocab_size=330)


def written(letters, length, seed=0):
    return "".join(random.Random(seed).choices(letters, k=length)).strip()


def scored_text(corpus, flags=None):
    return corpus.tokenizer.decode(corpus.val[corpus.val_scored.flags if flags is None else flags])


def letters_among(text, letters):
    return sum(letter in letters.strip() for letter in text)


def chat(*texts, roles=("user", "assistant")):
    return [{"role": roles[turn % len(roles)], "content": text} for turn, text in enumerate(texts)]


@pytest.mark.parametrize("seed", range(18))
def test_copies_cuts_reorderings_and_overlaps_are_left_out_and_new_text_stays(seed, write, chat_corpus):
    rng = random.Random(seed)
    old, new = list(SCRIPTS.values())[seed % 3]
    text = written(old, 6000, seed)

    def saved(name, texts):
        rng.shuffle(texts)
        if rng.random() < 0.5:
            return write(f"{name}.jsonl", [{"text": text} for text in texts])
        return [write(f"{name}/{number}.txt", text) for number, text in enumerate(texts)]

    step = rng.choice([1500, 3000, 6000])
    training = [text[max(0, start - 400) : start + step] for start in range(0, 6000, step)] * rng.choice([1, 2])
    cuts = [text[start : start + rng.randrange(200, 900)] for start in rng.sample(range(5700), rng.randint(1, 6))]
    fresh = [written(new, 300, number) for number in range(len(cuts) + 1)]
    parts = [rng.choice([[cut, more], [cut + more], [more + cut]]) for cut, more in zip(cuts, fresh, strict=False)]
    validation = [fresh[-1], *(text for part in parts for text in part)]
    data = DataConfig(path=saved("train", training), val_path=saved("val", validation))
    corpus = prepare(data, TOKENIZER, chat_corpus.tokenizer if seed % 2 else None)

    left = scored_text(corpus)
    assert letters_among(left, old) <= len(cuts)  # a token can straddle an edge
    assert 0 <= letters_among("".join(fresh), new) - letters_among(left, new) <= 20 * len(cuts)
    assert corpus.summary.left_out == pytest.approx(1 - corpus.val_bytes / len("".join(validation).encode()))


def test_every_tokenizer_leaves_out_the_same_text(write):
    text = written(OLD, 3000)
    data = DataConfig(path=write("a.txt", text), val_path=write("b.txt", text[500:900] + written(NEW, 400)))
    bpe, char = (prepare(data, TokenizerConfig(type, 330)) for type in ("bpe", "char"))
    assert bpe.val_fingerprint == char.val_fingerprint
    assert bpe.val_bytes == pytest.approx(char.val_bytes, abs=4)
    other = prepare(DataConfig(path=write("c.txt", text[1000:]), val_path=data.val_path), TOKENIZER)
    assert other.val_fingerprint != bpe.val_fingerprint


def test_shuffled_lines_and_rewrapped_capitals_are_found_and_stock_phrases_stay(write):
    stock = "the Senate and House of Representatives of the United States"
    lines = [written(OLD, 45, number) for number in range(60)]
    path = write("a.txt", "\n".join([*lines, stock]))
    fresh = f"{written(NEW, 300)} {stock} {written(NEW, 300, 1)}"
    words = " ".join(lines).upper().split()
    texts = ["\n".join(lines[::-2]), "\n".join(" ".join(words[at : at + 3]) for at in range(0, 200, 3)), fresh]
    corpus = prepare(DataConfig(path=path, val_path=write("b.jsonl", [{"text": text} for text in texts])), TOKENIZER)
    assert scored_text(corpus) == fresh


@pytest.mark.parametrize("as_chats", [False, True])
def test_stock_phrases_in_a_new_order_are_scored_and_a_copy_of_them_is_not(write, as_chats):
    rng = random.Random(0)
    phrases = [written(OLD, 30, number) for number in range(30)]
    texts = [rng.choices(phrases, k=60) for _ in range(61)]
    rows = [chat(*text) if as_chats else {"text": "\n".join(text)} for text in texts]
    data = DataConfig(path=write("a.jsonl", rows[1:]), val_path=write("b.jsonl", rows[:2]))
    assert prepare(data, TOKENIZER).summary.left_out == pytest.approx(0.5, abs=0.15)


def test_a_repeated_instruction_is_read_but_not_scored_and_a_short_answer_stays(write):
    instruction = written(OLD, 300)
    rows = [chat(f"{written(NEW, 60, number)} {instruction}", "YES") for number in range(40)]
    corpus = prepare(DataConfig(path=write("a.jsonl", rows)), TOKENIZER)
    chats = corpus.summary.val_documents
    assert corpus.tokenizer.decode(corpus.val).count(instruction) == chats
    assert letters_among(scored_text(corpus), OLD) == 0
    answers = trained_in_validation(corpus, [], ["user"])
    assert (scored_text(corpus, answers.flags), answers.bytes) == ("YES" * chats, 3 * chats)


def test_a_stretch_of_short_turns_is_found_under_other_names(write):
    turns = [written(OLD, 12, number) for number in range(80)]
    rows = [chat(*turns[31:60], roles=("Ann", "Bo")), chat(turns[5], written(NEW, 300), turns[9])]
    corpus = prepare(DataConfig(path=write("a.jsonl", [chat(*turns)]), val_path=write("b.jsonl", rows)), TOKENIZER)
    assert scored_text(corpus) == turns[5] + written(NEW, 300) + turns[9]


def test_a_short_document_is_left_out_only_if_it_is_a_copy(write):
    rows = [chat("ping", "pong", "tick", "tock"), chat("tick", "tock", "ping", "pong")]
    scored = [rows[0], chat("ping", "pong", "tick", "tock", "ping", "pong")]
    corpus = prepare(DataConfig(path=write("a.jsonl", rows), val_path=write("b.jsonl", scored)), TOKENIZER)
    assert scored_text(corpus) == "pingpongticktockpingpong"


def test_with_nothing_left_there_is_no_score(write):
    text = written(OLD, 3000)
    with pytest.raises(lm.UserError, match=r"All the validation text from data\.val_path=.* cannot give an honest"):
        prepare(DataConfig(path=write("a.txt", text), val_path=write("b.txt", text[777:1999])), TOKENIZER)


@pytest.mark.parametrize("copies", [1, 2])
def test_trials_and_the_mixer_get_text_that_the_rest_lacks(copies, write):
    path = write("a.jsonl", [{"text": written(OLD, 8000)}] * copies)
    whole = prepare(DataConfig(path=path), TOKENIZER)
    trial, mixed = whole.for_trials(), whole.with_text_aside()
    decode = whole.tokenizer.decode
    for rest, text in (trial, scored_text(trial)), (mixed, scored_text(mixed.aside)):
        assert len(text) > 500
        assert text[100:200] not in decode(rest.train)
        assert len(rest.train) > 0.7 * len(whole.train)


def test_a_confirmation_is_not_scored_on_a_passage_that_other_documents_have(write):
    quoted = written(OLD, 400)
    rows = [{"text": written(NEW, 150 + number, number) + quoted} for number in range(120)]
    corpus = prepare(DataConfig(path=write("a.jsonl", rows), fresh_part=3), TOKENIZER)
    assert corpus.summary.split_method == "part 3 of the training text"
    assert letters_among(scored_text(corpus), OLD) == 0 < letters_among(scored_text(corpus), NEW)


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """A run and its text. The last twentieth was held out."""
    folder = tmp_path_factory.mktemp("parent")
    text = written(OLD, 6000)
    (folder / "a.txt").write_text(text)
    words = f"data.path={folder / 'a.txt'}", f"run.root={folder}", "data.val_fraction=0.05", "train.steps=20"
    return train(*SMALL, *words), text


def evaluated(capsys, *words):
    capsys.readouterr()
    cli.main(["eval", *map(str, words)])
    return json.loads(capsys.readouterr().out) if "--json" in words else capsys.readouterr().out


def test_lm_eval_scores_only_what_is_new(parent, write, capsys):
    run, text = parent
    seen, new = write("seen.txt", text[1234:3000]), write("new.txt", written(NEW, 600))
    truth = evaluated(capsys, run.path, "--data", new, "--json")
    found = evaluated(capsys, run.path, "--data", new, seen, "--json")
    assert (found["bytes"], found["left_out"]) == (truth["bytes"], pytest.approx(0.746, abs=0.005))
    assert found["bpb"] == pytest.approx(truth["bpb"], rel=0.01)
    assert "Left out: 74.7% of the text" in evaluated(capsys, run.path, "--data", new, seen)

    with pytest.raises(SystemExit):
        evaluated(capsys, run.path, "--data", seen)
    assert "nothing to score it on" in capsys.readouterr().err
    line = evaluated(capsys, run.path, "--data", seen, "--include-seen").splitlines()[0]
    assert "bits per byte" in line
    assert "too optimistic, since the model was trained on 100.0% of this text" in line


def test_fine_tuning_on_a_shortened_copy_is_scored_on_what_no_ancestor_saw(parent, small, write, capsys):
    run, text = parent
    with pytest.raises(lm.UserError, match="cannot give an honest score"):
        job_of(*small, f"train.init_from={run.path}", f"data.path={write('cut.txt', text[:4000])}")

    words = f"train.init_from={run.path}", f"data.path={write('end.txt', text[3000:])}", "train.steps=2"
    child = train(*small, *words)
    corpus = planned_corpus(job_of(*small, *words))
    assert len(scored_text(corpus)) > 270
    assert scored_text(corpus) in text[int(0.95 * len(text)) :]
    assert f"{child.manifest().left_out:.1%} of it was left out" in capsys.readouterr().out
    nats = losses_by_token(lm.load(run.path).model, corpus.val, windows(len(corpus.val), 16))
    truth = nats[corpus.val_scored.flags].sum() / math.log(2) / len(scored_text(corpus))
    assert child.metrics()[0]["val/bpb"] == pytest.approx(truth)
    assert evaluated(capsys, child.path, "--json")["bpb"] == pytest.approx(child.result().best_val_bpb)

    only_the_parents = write("start.txt", text[:2000] + written(NEW, 500))
    assert evaluated(capsys, child.path, "--data", only_the_parents, "--json")["left_out"] > 0.79


def test_the_trials_of_a_rate_are_not_scored_on_the_parents_text(parent, small, write):
    run, text = parent
    paths = [write("a.txt", written(NEW, 3000)), write("b.txt", text)]
    words = *small, f"train.init_from={run.path}"
    corpus = planned_corpus(job_of(*words, f"data.path=[{','.join(paths)}]"))
    for left in scored_text(corpus.for_trials()), corpus.tokenizer.decode(corpus.with_text_aside().aside.val):
        assert letters_among(left, OLD) == 0 < letters_among(left, NEW)
    with pytest.raises(lm.UserError, match=r"A search scores its trials on training text that is new"):
        load_corpus(config_of(*words, f"data.path={paths[1]}")).for_trials()


def test_a_model_without_its_run_is_known_from_the_cache_or_else_says_so(parent, small, write, capsys, monkeypatch):
    run, text = parent
    model = shutil.copytree(run.model, "copied")
    assert {file.name for file in run.model.iterdir()} == {"config.json", "model.safetensors", "tokenizer.model"}
    mixed = write("mixed.txt", text[:2000] + written(NEW, 500))
    words = *small, f"train.init_from={model}", f"data.val_path={mixed}"
    assert letters_among(scored_text(load_corpus(config_of(*words))), OLD) == 0
    assert UNKNOWN_PAST not in evaluated(capsys, model, "--data", mixed)

    monkeypatch.setenv("LM_CACHE", "elsewhere")
    assert UNKNOWN_PAST in evaluated(capsys, model, "--data", mixed).splitlines()[0]
    child = train(*words, "train.steps=1")
    assert UNKNOWN_PAST in next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Validation:"))
    assert child.manifest().unknown_past
    assert UNKNOWN_PAST in evaluated(capsys, child.path).splitlines()[0]
    assert evaluated(capsys, child.path, "--data", mixed, "--json")["unknown_past"]


@pytest.mark.parametrize("release", ["0.2", "0.3"])
def test_a_run_of_an_earlier_release_is_known_from_its_text(release, parent, write, tmp_path, capsys, monkeypatch):
    run, text = parent
    copy = shutil.copytree(run.path, tmp_path / "run")
    with np.load(copy / "documents.npz") as stored:
        np.savez(tmp_path / "old.npz", **{name: stored[name] for name in ("trained", "lengths", "held_out")})
    (copy / "documents.npz").unlink()
    if release == "0.3":
        shutil.copy(tmp_path / "old.npz", copy / "documents.npz")
    words = copy, "--data", write("mixed.txt", text[100:2100] + written(NEW, 500)), "--json"
    monkeypatch.setenv("LM_CACHE", str(tmp_path / "empty"))
    found = evaluated(capsys, *words)
    assert (found["left_out"], found["unknown_past"]) == (pytest.approx(0.8, abs=0.01), False)

    config = copy / "config.yaml"
    config.write_text(config.read_text().replace(run.config()["data"]["path"], write("grown.txt", text + NEW * 9)))
    monkeypatch.setenv("LM_CACHE", str(tmp_path / "empty again"))
    found = evaluated(capsys, *words)
    assert (found["left_out"], found["unknown_past"]) == (pytest.approx(0.8, abs=0.01), True)


def test_a_tokenizer_that_loses_text_is_refused_by_every_way_in(parent, small, write, tmp_path, capsys):
    run, text = parent
    settings = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter([text[:999]]), model_prefix="stock", **settings)
    tokenizer = read_tokenizer(tmp_path / "stock.model")
    model = fresh_model(lm.load(run.path).model.config, tokenizer.vocab_size, tokenizer.eod_id, seed=0)
    save_model(tmp_path / "lossy", model, tokenizer, {})
    japanese = write("ja.txt", written(SCRIPTS["Japanese"][0], 2000))
    words = [word for word in small if not word.startswith("tokenizer.")]
    for way in "train.init_from=lossy", "tokenizer.path=stock.model":
        with pytest.raises(lm.UserError, match=r"loses some of this text: 100\.0% of its characters"):
            job_of(*words, way, f"data.path={japanese}")
    for flags in [], ["--include-seen"]:
        with pytest.raises(SystemExit):
            evaluated(capsys, "lossy", "--data", japanese, *flags)
        assert "loses some of this text" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--samples", "--min-bytes", "--seed"])
def test_a_flag_of_the_memorization_check_is_not_ignored_by_a_score(flag, parent, capsys):
    with pytest.raises(SystemExit):
        evaluated(capsys, parent[0].path, flag, 9)
    assert f"{flag} would do nothing without --memorization" in capsys.readouterr().err


@pytest.mark.parametrize("rare", ["someone", "Cy"])
def test_new_speakers_add_no_bytes_and_are_someone_where_the_model_knows_that(rare, small, write, capsys):
    rows = [chat(*(written(OLD, 20, 3 * n + at) for at in range(3)), roles=("Ann", "Bo", rare)) for n in range(30)]
    run = train(*small, f"data.path={write('a.jsonl', rows)}", "loss.ignore_roles=[Ann]", "train.steps=1")

    def figures(stranger):
        rows = [chat("qq", written(NEW, 20, n), roles=("Ann", stranger)) for n in range(20)]
        return evaluated(capsys, run.path, "--data", write("b.jsonl", rows), "--json")

    found = figures("A stranger with a long name")
    assert found["bytes_trained"] == found["bytes"] - 20 * len("qq")
    assert (found == figures(rare)) == (rare == "someone")
