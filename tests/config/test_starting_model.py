"""What train.init_from carries over from a model."""

import json
import shutil

import pytest
from helpers import SMALL, config_of, train

import lm

TEMPLATE = "<|role:Red|>{ask}<|role:Blue|>${answer}"
TYPED = "loss.ignore_roles=[Blue]", "tokenizer.symbols=[<url>]", "loss.ignore_symbols=[<url>]", "train.batch_size=8"
CARRIED = *TYPED, f"data.template={TEMPLATE}", "data.encoding=cp1252", "model.dropout=0.25", "loss.z_loss=0"


def write_rows(path, encoding, first=0):
    rows = [f"café {number}?,the cat {number} sees <url>" for number in range(first, first + 60)]
    path.write_text("\n".join(["ask,answer", *rows]), encoding=encoding)
    return f"data.path={path}"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parent")
    return train(*SMALL, *CARRIED, write_rows(folder / "a.csv", "cp1252"), f"run.root={folder}", "train.steps=3")


@pytest.fixture
def later(tmp_path):
    return write_rows(tmp_path / "later.csv", "cp1252", first=100)


def as_lm_0_3_wrote_it(model):
    settings = json.loads((model / "config.json").read_text(encoding="utf-8"))
    del settings["provenance"]["settings"]
    (model / "config.json").write_text(json.dumps(settings), encoding="utf-8")


@pytest.mark.parametrize("way", ["run", "checkpoint", "copied out", "older run"])
def test_the_new_run_is_as_if_the_parents_settings_were_typed(parent, later, tmp_path, way):
    start = parent.checkpoint("last") if way == "checkpoint" else parent.path
    if way == "copied out":
        start = shutil.copytree(parent.model, tmp_path / "a/b")
    if way == "older run":
        start = shutil.copytree(parent.path, tmp_path / "old")
        as_lm_0_3_wrote_it(start / "model")
    words = f"train.init_from={start}", later
    assert config_of(*words) == config_of(*words, *CARRIED)


def test_an_older_model_without_its_run_still_shows_its_masks_and_batch_size(parent, tmp_path):
    as_lm_0_3_wrote_it(shutil.copytree(parent.model, tmp_path / "a/b"))
    config = config_of(f"train.init_from={tmp_path / 'a/b'}", "data=sotu")
    assert (config.loss.ignore_roles, config.train.batch_size) == (["Blue"], 8)


def test_the_bot_stays_the_same_speaker_and_lm_says_what_it_carried(parent, later, tmp_path, capsys):
    child = train(f"train.init_from={parent.path}", later, f"run.root={tmp_path}", "train.steps=1", *SMALL[-3:])
    assert lm.load(child.path).roles == lm.load(parent.path).roles
    assert lm.load(child.path).roles.answers == "Red"
    said = capsys.readouterr().out.partition("Carried over from train.init_from")[2].splitlines()[1]
    assert all(word in said for word in CARRIED)


def test_what_the_user_sets_wins(parent, later):
    words = f"train.init_from={parent.path}", later
    config = config_of(*words, "loss.ignore_roles=[]", "~loss.ignore_symbols", "train.batch_size=2", "model.dropout=0")
    assert (config.loss.ignore_roles, config.loss.ignore_symbols) == ([], [])
    assert (config.train.batch_size, config.model.dropout) == (2, 0)
    data = config_of(*words, "data.text_field=answer").data
    assert (data.text_field, data.template, data.encoding) == ("answer", None, "cp1252")
    assert config_of(*words, "hardware.devices=3").train.batch_size == 9


def test_other_files_are_read_in_their_own_way(parent, tmp_path, capsys):
    start = f"train.init_from={parent.path}"
    data = config_of(start, write_rows(tmp_path / "new.csv", "utf-8")).data
    assert (data.template, data.encoding) == (TEMPLATE, "utf-8")
    (tmp_path / "notes.jsonl").write_text('{"text": "the cat"}')
    (tmp_path / "chat.txt").write_text("01/02/2024, 10:00 - Red: the cat\n" * 9)
    for name in "notes.jsonl", "chat.txt":
        assert config_of(start, f"data.path={tmp_path / name}").data.template is None
        assert "read without the data.template" in capsys.readouterr().err


def test_a_model_passes_on_no_other_key(parent, tmp_path):
    file = shutil.copytree(parent.model, tmp_path / "a/b") / "config.json"
    settings = json.loads(file.read_text(encoding="utf-8"))
    settings["provenance"]["settings"] |= {"plugins": ["x.py"], "tokenizer.symbols": ["${oc.env:HOME}"]}
    file.write_text(json.dumps(settings), encoding="utf-8")
    config = config_of(f"train.init_from={file.parent}", "data=sotu")
    assert (config.plugins, config.tokenizer.symbols) == ([], ["${oc.env:HOME}"])
