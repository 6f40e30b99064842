"""A pseudonym tells nothing about its number, and stays with its person."""

import hashlib
import shutil
from pathlib import Path

from helpers import config_of, train

import lm
from lm import cli
from lm.data.reading.logs.conversations import Conversations
from lm.training.job import load_corpus

FIRST, SECOND, THIRD = "+44 7700 900123", "+44 7700 900456", "+44 7700 900789"
OLD_RUN = Path(__file__).parents[2] / "stored_runs" / "v4"


def export(prose, speakers, days):
    """Each person's messages start with a letter of their own."""
    letters = {FIRST: "A", SECOND: "B", THIRD: "C"}
    return "".join(
        f"{day}/03/2025, 10:{turn:02} - {name}: {letters.get(name, 'Z')} {prose(12, 100 * day + turn)}\n"
        for day in days
        for turn, name in enumerate(speakers * 4)
    )


def speakers_by_letter(corpus):
    tokenizer = corpus.tokenizer
    roles = {tokenizer.role_id(role): role for role in tokenizer.roles}
    tokens = corpus.train.tolist()
    pairs = {(tokenizer.decode([tokens[at + 1]])[0], roles[id]) for at, id in enumerate(tokens) if id in roles}
    assert len(dict(pairs)) == len(pairs)
    return dict(pairs)


def test_a_pseudonym_follows_from_the_chat_and_not_from_the_number(read, write, prose):
    text = export(prose, [FIRST, SECOND], range(1, 6))
    names = [name for name, _ in read(write("a.txt", text)).turns[:2]]
    assert len({name for name in names if name.startswith("member-")}) == 2
    others = text.replace(FIRST, "ann@example.org").replace(SECOND, "447700900999")
    assert [name for name, _ in read(write("b.txt", others)).turns[:2]] == names
    longer = export(prose, [FIRST, SECOND], range(1, 9)).replace(FIRST, "Saved at last")
    assert read(write("c.txt", longer)).turns[1][0] == names[1]


def test_a_continued_model_keeps_each_persons_name(small, write, prose, tmp_path, monkeypatch, capsys):
    words = [word for word in small if not word.startswith("data.path")]
    parent = train(*words, "train.steps=2", f"data.path={write('a.txt', export(prose, [FIRST, SECOND], range(1, 9)))}")
    before = speakers_by_letter(load_corpus(config_of(f"run.resume={parent.path}")))
    for file in parent.model.iterdir():
        assert hashlib.sha256(b"447700900123").hexdigest()[:6].encode() not in file.read_bytes()

    monkeypatch.setenv("LM_CACHE", str(tmp_path / "another machine"))
    later = write("b.txt", export(prose, [THIRD, SECOND, FIRST], range(20, 28)))
    words = [word for word in words if not word.startswith(("model.", "tokenizer."))]
    child = train(*words, "train.steps=2", f"data.path={later}", f"train.init_from={parent.path}")
    after = speakers_by_letter(load_corpus(config_of(f"run.resume={child.path}")))
    assert (after["A"], after["B"]) == (before["A"], before["B"])
    assert lm.load(child.path).tokenizer.roles == [before["A"], before["B"], after["C"]]

    capsys.readouterr()
    cli.main(["eval", str(parent.path), "--data", write("c.txt", export(prose, [SECOND, FIRST], [29]))])
    assert "no token" not in capsys.readouterr().err


def test_a_model_of_the_last_release_keeps_its_pseudonym(write, prose, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(OLD_RUN, tmp_path / "stored"))
    later = write("b.txt", export(prose, [SECOND, FIRST], range(1, 9)))
    corpus = load_corpus(config_of("train.init_from=stopped/checkpoints/last.ckpt", f"data.path={later}"))
    assert speakers_by_letter(corpus)["A"] == "member-" + hashlib.sha256(b"447700900123").hexdigest()[:6]


def test_a_command_parses_a_log_once(write, prose, monkeypatch):
    parsed = []
    finish = Conversations.finish
    monkeypatch.setattr(Conversations, "finish", lambda *args: parsed.append(finish(*args)))
    cli.main(["data", write("a.txt", export(prose, ["Red", "Blue"], range(1, 5))), "--vocab-size", "300"])
    assert len(parsed) == 1
    path = write("b.txt", export(prose, ["Red", "Blue"], range(5, 9)))
    load_corpus(config_of("model=auto", "tokenizer.vocab_size=300", f"data.path={path}"))
    assert len(parsed) == 2
