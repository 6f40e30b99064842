import os
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from lm.data.config import TokenizerConfig
from lm.data.reading.passages import Passage
from lm.data.tokenizers.own import load_tokenizer, train_tokenizer
from lm.errors import UserError

TRAPS = [
    "\t",
    "   ",
    " ",
    "\r\n",
    "\0",
    "日本語",
    "👩‍🔬",
    "\u2581",
    "\u2585",
    "\ufeff",
    "ｶﬁ",
    "<url>",
    "[a b]",
    "<0x41>",
]
CONTROL_NAMES = ["<unk>", "<s>", "</s>", "<|end_of_turn|>", "<|role:user|>", "<|endoftext|>"]
tricky_text = st.lists(st.sampled_from(TRAPS + CONTROL_NAMES) | st.text(max_size=5)).map("".join)


def train(text, role=None, **settings):
    return train_tokenizer([Passage(text, role)], len(text), TokenizerConfig(**settings))


@pytest.fixture(scope="module", params=["bpe", "unigram", "char", "byte_bpe"])
def tokenizer(request, prose, tmp_path_factory):
    text = prose(2000) + " ".join(TRAPS + CONTROL_NAMES) * 20
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "byte_bpe":
        trained = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
        trained.train_from_iterator([text], 500, special_tokens=["<|endoftext|>"], show_progress=False)
        trained.save(str(folder / "tokenizer.json"))
        return load_tokenizer(folder, "byte_bpe")
    train(text, "user", type=request.param, vocab_size=600, symbols=["<url>", "[a b]"]).save(folder)
    return load_tokenizer(folder, "sentencepiece")


@given(text=tricky_text)
def test_any_text_comes_back_and_forges_no_control_token(tokenizer, text):
    ids = tokenizer.encode(text)
    pieces = [tokenizer.token_bytes(id) for id in ids]
    assert tokenizer.decode(ids) == text
    assert b"".join(pieces) == text.encode()
    assert all(pieces)
    assert tokenizer.encode_many([text, "a"])[0] == ids


def test_control_tokens_stand_for_no_text(tokenizer):
    assert tokenizer.token_bytes(tokenizer.eod_id) == b""
    assert tokenizer.decode([tokenizer.eod_id, *tokenizer.encode(" a"), tokenizer.eod_id]) == " a"


def test_tokens_are_found_by_name_or_text(tokenizer):
    assert tokenizer.token_id("<|endoftext|>" if tokenizer.kind == "byte_bpe" else "</s>") == tokenizer.eod_id
    assert [tokenizer.token_id("\n")] == tokenizer.encode("\n")
    with pytest.raises(UserError, match="tokens, not one"):
        tokenizer.token_id("several words here")


def test_the_saved_file_holds_symbols_and_roles_and_is_plain_sentencepiece(chat_corpus, tmp_path):
    chat_corpus.tokenizer.save(tmp_path)
    tokenizer = load_tokenizer(tmp_path, "sentencepiece")
    plain = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert tokenizer.roles == ["user", "Dr. Ω"]
    assert tokenizer.fingerprint == chat_corpus.tokenizer.fingerprint
    assert tokenizer.encode("<url>[a b]") == [tokenizer.token_id("<url>"), tokenizer.token_id("[a b]")]
    assert tokenizer.encode_chat([("user", "a  日本")], next_role="Dr. Ω") == [
        plain.piece_to_id("<|role:user|>"),
        *plain.encode("a  日本"),
        plain.piece_to_id("<|end_of_turn|>"),
        tokenizer.role_id("Dr. Ω"),
    ]
    with pytest.raises(UserError, match=r"Its roles are user, Dr\. Ω"):
        tokenizer.role_id("assistant")


def test_without_chat_tokens_a_chat_is_a_transcript(prose):
    tokenizer = train(prose(100))
    assert (tokenizer.roles, tokenizer.end_of_turn_id) == ([], None)
    assert tokenizer.decode(tokenizer.encode_chat([("user", "Hi")], "bot")) == "user:\nHi\n\nbot:\n"


def test_char_has_the_bytes_three_specials_and_every_character():
    assert train("ab \n" * 5000 + "Z", type="char").vocab_size == 256 + 3 + 5


@pytest.mark.parametrize("type", ["bpe", "unigram", "char"])
@pytest.mark.parametrize("vocab_size", [1, 100, 300])
def test_too_small_a_vocabulary_is_refused_with_a_size_that_works(type, vocab_size):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 100))) * 3
    with pytest.raises(UserError, match=r"too small .* Set tokenizer\.vocab_size=360 or more"):
        train(text, type=type, vocab_size=vocab_size)
    assert train(text, type=type, vocab_size=360).vocab_size == 360


def test_a_symbol_cannot_be_a_control_token():
    with pytest.raises(UserError, match=r"tokenizer\.symbols=.*</s>"):
        train("abc", symbols=["</s>"])


@pytest.mark.integration
def test_training_is_silent_and_repeats_across_processes(prose, write, tmp_path):
    script = """
import sys
from lm.data.corpus import DataConfig, TokenizerConfig, prepare
for type in ("bpe", "unigram"):
    print(prepare(DataConfig(path=sys.argv[1]), TokenizerConfig(type, 600)).fingerprint)
"""
    command = [sys.executable, "-c", script, write("a.txt", prose(5000))]
    first, second = (
        subprocess.run(
            command, env=os.environ | {"LM_CACHE": str(tmp_path / n), "OMP_NUM_THREADS": n}, capture_output=True
        )
        for n in "12"
    )
    assert first.stderr == b""
    assert len(first.stdout.split()) == 2
    assert first.stdout == second.stdout


@pytest.mark.parametrize("content", ["", "not a model"])
@pytest.mark.parametrize(("name", "kind"), [("tokenizer.model", "sentencepiece"), ("tokenizer.json", "byte_bpe")])
def test_a_damaged_file_is_named(name, kind, content, write, tmp_path):
    write(name, content)
    with pytest.raises(UserError, match=f"{name} is not a usable"):
        load_tokenizer(tmp_path, kind)


@pytest.mark.parametrize("kind", ["bpe", "unigram", "char"])
@pytest.mark.parametrize("rare", ["", " "])
def test_a_space_is_kept_though_the_training_text_has_next_to_none(kind, rare):
    text = "今日は晴れです。明日は雨でしょう。\n" * 300 + f"雨{rare}です"
    tokenizer = train_tokenizer([Passage(text)], len(text), TokenizerConfig(kind, 300))
    assert tokenizer.decode(tokenizer.encode("雨 です")) == "雨 です"
