import json

import numpy as np
import pytest
from helpers import config_of, train

import lm
from lm.cli import main
from lm.convert.exporting.targets import export
from lm.data.placeholders import with_placeholders
from lm.ops import IGNORE
from lm.training.job import load_corpus, training_batches

PRIVATE = {
    "<|link|>": [
        "https://example.com/a?b=c&d=1#e",
        "www.example.org",
        "example.com",
        "chat.example/Ab12",
        "HTTP://X.Y",
    ],
    "<|email|>": ["ann.b+c@mail.example.co.uk", "josé@example.es", "mailto:a@example.com"],
    "<|phone|>": [
        "+44 7700 900123",
        "(202) 555-0143",
        "202.555.0143",
        "090-1234-5678",
        "０９０１２３４５６７８",
        "+4930123",
    ],
}
ORDINARY = ["2024-03-01 10:00", "01.03.2024 10", "3.14159265358", "1 000 000 000", "$123456789", "1990-2000, 2010"]
ORDINARY += [
    "1 2 3 4 5 6 7 8 9 10",
    "00:57:31.123456 2210",
    "so.then",
    "notes.txt",
    "e.g. and/or",
    "@tevin",
    "v1.2.3",
    "a @ b.c",
]


@pytest.mark.parametrize(("placeholder", "text"), [(key, text) for key, texts in PRIVATE.items() for text in texts])
@pytest.mark.parametrize("around", ["{}", "See {}.", "(at {}), ok", "連絡は{}まで。"])
def test_what_is_private_becomes_a_placeholder(placeholder, text, around):
    assert with_placeholders(around.format(text)) == around.format(placeholder)


@pytest.mark.parametrize("text", ORDINARY)
def test_ordinary_text_stays(text):
    assert with_placeholders(text) == text


@pytest.fixture
def log(write, prose):
    def said(n):
        return f"{prose(3, n)} https://secret.example/{n}" if n % 4 else f"ann@secret.example {prose(3, n)}"

    return write("log.jsonl", [{"speaker": "AB"[n % 2], "text": said(n), "ts": n // 6 * 10**5} for n in range(300)])


def test_lm_data_shows_and_counts_them_unless_they_are_off(log, capsys):
    main(["data", log, "--vocab-size", "340"])
    shown = capsys.readouterr().out
    assert "<|email|> 75, <|link|> 225" in shown
    assert "secret" not in shown
    main(["data", log, "--vocab-size", "340", "--no-placeholders"])
    assert "https://secret.example/1" in capsys.readouterr().out


@pytest.mark.parametrize("tokenizer", ["new", "inherited"])
def test_they_are_read_but_never_trained_on_or_written(small, log, trained_run, tokenizer, tmp_path):
    words = [word for word in small if not word.startswith("data.path")] + [f"data.path={log}"]
    if tokenizer == "inherited":
        words = [word for word in words if not word.startswith(("model.", "tokenizer."))]
        words.append(f"train.init_from={trained_run.path}")
    config = config_of(*words)
    corpus = load_corpus(config)
    ids = corpus.tokenizer.placeholder_ids
    assert [corpus.tokenizer.encode(text)[-1] in ids for text in ("a <|link|>", "<|email|>")] == [True, True]
    inputs, targets = np.concatenate([training_batches(config, corpus).batch(step) for step in range(9)], axis=1)
    assert np.isin(inputs, ids).any()
    assert not np.isin(targets, ids).any()
    assert (targets != IGNORE).mean() > 0.8

    run = train(*words)
    written = lm.load(run.path).generate(
        [[1]] * 8, max_new_tokens=200, temperature=100, top_k=0, stop_tokens=[], seed=0
    )
    assert not np.isin(written, ids).any()
    export(run.path, "hf", tmp_path / "hf")
    suppressed = json.loads((tmp_path / "hf/generation_config.json").read_text())["suppress_tokens"]
    assert suppressed == sorted([*ids, corpus.tokenizer.encode("⓵")[0]])  # and the start of what stands for a name
