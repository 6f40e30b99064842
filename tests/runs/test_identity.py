import ast
import json
import shutil

import pytest
from helpers import config_of, job_of

from lm import source
from lm.data import corpus
from lm.runs import identity
from lm.runs.folder import RunFolder
from lm.train import main


@pytest.fixture
def edit_lm(tmp_path, monkeypatch):
    """Edit a copy of the package, which is then the one that is hashed."""
    copy = shutil.copytree(source.PACKAGE, tmp_path / "lm")
    monkeypatch.setattr(source, "PACKAGE", copy)
    monkeypatch.setattr(identity, "code_hash", identity.code_hash.__wrapped__)
    monkeypatch.setattr(corpus, "tokenizing_code", corpus.tokenizing_code.__wrapped__)

    def edit(file, old, new):
        text = (copy / file).read_text(encoding="utf-8")
        assert old in text
        (copy / file).write_text(text.replace(old, new), encoding="utf-8")

    return edit


def test_lms_code_counts_and_its_comments_do_not(small, edit_lm):
    before = job_of(*small).id
    edit_lm("model/blocks.py", '"""One layer', '# A comment.\n"""A single layer')
    edit_lm("reporting/tables.py", "def ", "def renamed_")
    assert job_of(*small).id == before
    edit_lm("model/blocks.py", "0.044715", "0.05")
    assert job_of(*small).id != before


def test_tokens_are_made_again_when_their_code_changes(small, edit_lm):
    def folder():
        config = config_of(*small)
        return corpus.prepare(config.data, config.tokenizer).train.filename

    before = folder()
    edit_lm("data/split.py", '"""Divides', '"""Splits')
    assert folder() == before
    edit_lm("data/held_out.py", "FEW_DOCUMENTS = 10", "FEW_DOCUMENTS = 11")
    assert folder() != before


@pytest.mark.parametrize(
    ("one", "other"), [("x = 1", "x = 1.0"), ("f(0)", "f(False)"), ("f('')", "f(None)"), ("f([])", "f(())")]
)
def test_values_that_python_calls_equal_or_empty_are_told_apart(one, other):
    assert source.outline(ast.parse(one)) != source.outline(ast.parse(other))


def test_a_key_that_a_stored_config_lacks_counts_as_its_default(trained_run, tmp_path, capsys):
    run = RunFolder(shutil.copytree(trained_run.path, tmp_path / "run"))
    config = run.config()
    del config["model"]["doc_mask"], config["ideas"]
    run.write_config(config)
    for change, started in (
        ("model.doc_mask=true", "model.doc_mask=false"),
        ("ideas.softcap=true", "ideas.softcap=false"),
    ):
        with pytest.raises(SystemExit):
            main([f"run.resume={run.path}", change])
        assert f"was started with {started}" in capsys.readouterr().err
    main([f"run.resume={run.path}", "train.micro_batch_size=1", "hardware.precision=bf16", "loggers=csv"])
    assert "already finished" in capsys.readouterr().out


def test_a_result_may_lack_new_fields_and_have_newer_ones(trained_run, tmp_path):
    run = RunFolder(shutil.copytree(trained_run.path, tmp_path / "run"))
    stored = json.loads((run.path / "result.json").read_text())
    del stored["flops"], stored["stopped_early"]
    (run.path / "result.json").write_text(json.dumps(stored | {"from_the_future": 1}))
    assert run.result() == trained_run.result()
