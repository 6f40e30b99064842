import gzip
import json
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceTrainer

from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import prepare
from lm.data.encoding import encode_for_scoring
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import split_text
from lm.errors import UserError

SMALL = TokenizerConfig(vocab_size=500)


def documents(tokens, tokenizer):
    assert tokens[0] == tokenizer.eod_id
    return [tokenizer.decode(part) for part in np.split(tokens, np.flatnonzero(tokens == tokenizer.eod_id))[1:]]


def parts(corpus):
    return documents(corpus.train, corpus.tokenizer), documents(corpus.val, corpus.tokenizer)


@pytest.fixture
def texts(prose):
    return [prose(30, seed) for seed in range(200)]


@pytest.fixture
def data(texts, write):
    return DataConfig(path=write("a.jsonl", [{"text": text} for text in texts]))


def test_documents_are_dealt_whole_into_two_parts(data, texts):
    corpus = prepare(data, SMALL)
    train, val = parts(corpus)
    assert sorted(train + val) == sorted(texts)
    assert val != texts[-len(val) :]
    assert corpus.val_bytes == len("".join(val)) == pytest.approx(5_000, rel=0.05)
    assert corpus.describe()[0].endswith(
        f"{len(train)} documents, {len(''.join(train)):,} bytes, {len(corpus.train):,} tokens"
    )
    assert corpus.train.dtype == np.uint16
    assert not corpus.train.flags.writeable


def test_one_long_line_is_split_as_nanogpt_does_and_tokenized_as_a_whole(prose, write):
    text = "é" * 100 + prose(20_000)
    data = DataConfig(path=write("a.txt", text), val_fraction=0.1)
    corpus, boundary = prepare(data, SMALL), int(len(text) * 0.9)
    assert parts(corpus) == ([text[:boundary]], [text[boundary:]])
    assert corpus.train[1:].tolist() == corpus.tokenizer.encode(text[:boundary])


def test_the_default_validation_text_is_capped(write):
    data = DataConfig(path=write("a.txt", "x" * 10_000_000))
    split = split_text(data, [Reader(find_source("data.path", data.path), data)])
    assert sum(len(passage.text) for passage in split.train("")) == 9_700_000


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    lengths=st.lists(st.sampled_from([1, 2, 30, 2000]), min_size=2, max_size=14),
    fraction=st.sampled_from([None, 0.001, 0.5, 0.999]),
    split=st.sampled_from(["auto", "documents", "tail"]),
)
def test_neither_part_is_ever_empty_and_nothing_is_lost(lengths, fraction, split, write, chat_corpus):
    rng = random.Random(0)
    texts = [chr(0x430 + n) + "".join(rng.choices("абвгдежз", k=length - 1)) for n, length in enumerate(lengths)]
    path = write("a.jsonl", [{"text": text} for text in texts])
    corpus = prepare(DataConfig(path=path, val_fraction=fraction, split=split), SMALL, chat_corpus.tokenizer)
    train, val = parts(corpus)
    assert all(train + val)
    assert len("".join(train + val)) == sum(lengths)
    assert corpus.val_bytes == 2 * len("".join(val))


@pytest.mark.parametrize("type", ["bpe", "unigram", "char"])
@pytest.mark.parametrize("text", ["ab", "\na", "\t\tx", "\u2581\u2585", "🙂🙂🙂"])
def test_the_least_text_still_works(text, type, write):
    train, val = parts(prepare(DataConfig(path=write("a.txt", text)), TokenizerConfig(type)))
    assert train[0] + val[0] == text


def test_an_empty_validation_part_is_refused(write):
    path = write("a.txt", "one document")
    with pytest.raises(UserError, match=r"validation part empty. Set data\.split=tail"):
        prepare(DataConfig(path=path, split="documents"), SMALL)
    with pytest.raises(UserError, match=r"data\.val_path=.* is empty"):
        prepare(DataConfig(path=path, val_path=write("b.txt", "")), SMALL)


def test_validation_text_never_reaches_the_tokenizer(data, texts, write):
    first, second = (prepare(replace(data, val_path=write("v.txt", text * 500)), SMALL) for text in ("日本", "xyz "))
    assert parts(first) == (texts, ["日本" * 500])
    assert first.tokenizer.fingerprint == second.tokenizer.fingerprint
    assert first.val_fingerprint != second.val_fingerprint


def test_the_validation_text_is_the_same_for_every_tokenizer_and_cut(data, texts):
    whole, char = prepare(data, SMALL), prepare(data, TokenizerConfig("char"))
    cut = prepare(replace(data, max_tokens=1000), SMALL)
    assert len({(corpus.val_fingerprint, corpus.val_bytes) for corpus in (whole, char, cut)}) == 1
    assert len({corpus.fingerprint for corpus in (whole, char, cut)}) == 3
    kept = parts(cut)[0]
    assert len(cut.train) == 1000
    assert set(kept[:-1]) < set(parts(whole)[0])
    assert max(map(texts.index, kept[:-1])) > 100
    assert cut.summary.train_bytes == len("".join(kept))


def test_the_same_text_saved_another_way_gives_the_same_tokens(data, texts, write, tmp_path):
    for number, text in enumerate(texts):
        write(f"folder/{number:03}.txt", "\ufeff" + text)
    paths = [data.path, str(tmp_path / "folder"), write("b.json.gz", gzip.compress(json.dumps(texts).encode()))]
    assert len({prepare(DataConfig(path=path), SMALL).fingerprint for path in paths}) == 1


def test_chats_are_stored_as_encode_chat_lays_them_out(chats, chat_corpus, write):
    tokenizer = chat_corpus.tokenizer
    tokens, size, *_ = encode_for_scoring(DataConfig(path=write("a.jsonl", chats)), tokenizer)
    turns = [[(message["role"], message["content"]) for message in chat["messages"]] for chat in chats]
    assert tokens.tolist() == [id for chat in turns for id in [tokenizer.eod_id, *tokenizer.encode_chat(chat)]]
    assert size == sum(len(text.encode()) for chat in turns for _, text in chat)
    assert sorted([*chat_corpus.train, *chat_corpus.val]) == sorted(tokens)


def test_a_foreign_tokenizer_is_used_and_its_faults_are_told(chats, prose, write, tmp_path):
    with (tmp_path / "stock.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter([prose(300)]), model_writer=file, vocab_size=50, minloglevel=2
        )
    data, stock = DataConfig(path=write("a.jsonl", chats)), TokenizerConfig(path=file.name, add_roles=False)
    corpus = prepare(data, stock)
    assert corpus.tokenizer.vocab_size == 50
    assert "spelt out as text: Dr. Ω, user" in corpus.warnings[0]
    assert "loses 7.4% of this text" in corpus.warnings[1]
    with pytest.raises(UserError, match="'<url>' is"):
        prepare(data, replace(stock, symbols=["<url>"]))


def test_ids_past_65535_are_stored_whole(write):
    characters = "".join(map(chr, range(0x20000, 0x20000 + 66_000)))
    data = DataConfig(path=write("a.txt", characters), val_path=write("b.txt", characters[-1:-50:-1]))
    corpus = prepare(data, TokenizerConfig("char", 70_000))
    assert corpus.train.max() > 65_535
    assert parts(corpus)[0] == [characters]


def test_warnings_survive_the_cache(prose, write, tmp_path):
    write("a.jsonl", [{"text": f"{prose(20)} {seed}"} for seed in range(60)])
    write("photo.png", "x")
    first, second = (prepare(DataConfig(path=str(tmp_path)), TokenizerConfig()).warnings for _ in range(2))
    assert first == second
    for warning, expected in zip(first, ["photo.png", "vocabulary shrank", "noisy"], strict=True):
        assert expected in warning


@pytest.mark.parametrize("settings", [{}, {"max_tokens": 900}, {"split": "tail"}])
def test_the_marked_tokens_are_those_of_the_marked_turns(settings, write):
    rng = random.Random(0)

    def message(number):
        is_bad = number % 7 < 3
        return {
            "role": "ab"[number % 2],
            "content": "".join(rng.choices("BAD " if is_bad else "OK ", k=40)),
            "weight": int(not is_bad),
        }

    chats = [{"messages": [message(3 * row + n) for n in range(3)]} for row in range(100)]
    corpus = prepare(DataConfig(path=write("a.jsonl", chats), **settings), SMALL)
    texts = [encode_for_scoring(DataConfig(path=write("a.jsonl", chats)), corpus.tokenizer)[:3:2]]
    for part in corpus, corpus.for_trials():
        texts += [(part.train, part.train_marked), (part.val, part.val_marked)]
    for tokens, edges in texts:
        is_marked = np.searchsorted(edges, np.arange(len(tokens)), side="right") % 2 == 1
        assert set(corpus.tokenizer.decode(tokens[is_marked])) == set("BAD ")
        assert set(corpus.tokenizer.decode(tokens[~is_marked])) == set("OK ")
        assert corpus.tokenizer.eod_id not in tokens[is_marked]
    unmarked = [{"messages": [m | {"weight": 1} for m in chat["messages"]]} for chat in chats]
    plain = prepare(DataConfig(path=write("b.jsonl", unmarked), **settings), SMALL)
    assert plain.train.tolist() == corpus.train.tolist()
    assert plain.fingerprint != corpus.fingerprint


def test_a_speaker_has_one_token_whatever_the_files_call_them(prose, write):
    def chats(name, *pairs, start=0):
        rows = [[{"role": role, "content": prose(9, start + n)} for role in pairs[n % len(pairs)]] for n in range(20)]
        return write(name, rows)

    usual, other = ("user", "assistant"), ("human", "gpt")
    ours, theirs = (prepare(DataConfig(path=chats(f"{pair[0]}.jsonl", pair)), SMALL) for pair in (usual, other))
    mixed = prepare(DataConfig(path=chats("mixed.jsonl", other, usual, ("User", "GPT"))), SMALL)
    assert mixed.fingerprint == ours.fingerprint
    assert mixed.own_roles(["human", "user"]) == ["user"]
    assert theirs.tokenizer.roles == ["human", "gpt"]
    assert theirs.own_roles(["user", "nobody"]) == ["human", "nobody"]

    data = DataConfig(path=chats("a.jsonl", usual))
    tuned = prepare(data, SMALL, theirs.tokenizer)
    assert (tuned.fingerprint, tuned.val_fingerprint) == (theirs.fingerprint, ours.val_fingerprint)
    assert sorted(encode_for_scoring(data, theirs.tokenizer)[0]) == sorted([*theirs.train, *theirs.val])
    held_out = [prepare(replace(data, val_path=chats("b.jsonl", pair, start=20)), SMALL) for pair in (usual, other)]
    assert held_out[0].val.tolist() == held_out[1].val.tolist()


def test_a_plain_tokenizer_gains_roles_unless_told_not_to(data, chats, write):
    plain, chat_data = prepare(data, SMALL).tokenizer, DataConfig(path=write("chats.jsonl", chats))
    assert "spelt out as text" in prepare(chat_data, replace(SMALL, add_roles=False), plain).warnings[0]
    gained = prepare(chat_data, SMALL, plain)
    assert gained.tokenizer.roles == ["user", "Dr. Ω"]
    assert prepare(chat_data, SMALL, gained.tokenizer).fingerprint == gained.fingerprint


def test_a_loss_weight_of_zero_masks_a_turn_or_leaves_out_a_row_and_any_other_is_named(write):
    def chat(number, weight=1.0):
        turns = ("user", "QQQ", 0.0), ("assistant", "BBB", 0), ("assistant", f"{number}", 0.5)
        messages = [{"role": role, "content": text, "loss_weight": mark} for role, text, mark in turns]
        return {"messages": messages, "loss_weight": weight}

    corpus = prepare(DataConfig(path=write("a.jsonl", [*map(chat, range(20)), chat("ZZZ", 0)])), SMALL)
    is_marked = np.searchsorted(corpus.train_marked, np.arange(len(corpus.train)), side="right") % 2 == 1
    assert set(corpus.tokenizer.decode(corpus.train[is_marked])) == set("QB")
    assert corpus.tokenizer.decode(corpus.train[~is_marked]).isdigit()
    assert corpus.summary.marked_roles == ["user"]
    for said in "marked as bad", "Gave full weight to turns", "Left out rows whose loss_weight is 0: 1":
        assert said in " ".join(corpus.warnings)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("data", "path", []),
        ("data", "val_path", 3),
        ("data", "sha256", "abc"),
        ("data", "encoding", "hex"),
        ("data", "val_fraction", 1),
        ("data", "split", "random"),
        ("data", "max_tokens", 0),
        *(("data", "template", text) for text in ("no field", "{a", "{a}}", "{a}<|role:user|>{b}", "<|role: |>{a}")),
        ("tokenizer", "type", "word"),
        ("tokenizer", "vocab_size", 0),
        ("tokenizer", "symbols", [""]),
    ],
)
def test_a_bad_setting_names_its_key(section, key, value):
    with pytest.raises(UserError, match=rf"^{section}\.{key}="):
        {"data": DataConfig, "tokenizer": TokenizerConfig}[section](**{key: value})
