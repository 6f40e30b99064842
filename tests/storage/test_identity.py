import ast
import json
import shutil
import sys
from pathlib import Path

import pytest
from helpers import config_of, job_of, train

from lm import source
from lm.data import corpus
from lm.launch.running.in_process import train_here
from lm.storage import identity
from lm.storage.folder import RunFolder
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
    edit_lm("reporting/pages/tables.py", "def ", "def renamed_")
    edit_lm("training/stepping/recorder.py", "Training diverged", "The run has diverged")
    edit_lm("training/fit.py", "so the curves have a gap", "and {folder} has a gap")
    edit_lm("data/reading/tables.py", "HEADER_SEARCH_LINES = 20", "HEADER_SEARCH_LINES = 21")
    assert job_of(*small).id == before
    edit_lm("model/blocks.py", "0.044715", "0.05")
    assert job_of(*small).id != before


def test_moving_and_joining_files_changes_no_identity(edit_lm):
    before, package = identity.code_hash(), source.PACKAGE
    (package / "ops/rotary.py").rename(package / "turning.py")
    with (package / "model/layers.py").open("a") as file:
        file.write((package / "model/additions.py").read_text() + "\n\ndef unused():\n    return 1\n")
    (package / "model/additions.py").unlink()
    for file in package.rglob("*.py"):
        text = file.read_text().replace("lm.ops.rotary", "lm.turning")
        file.write_text(text.replace("lm.model.additions", "lm.model.layers"))
    assert identity.code_hash() == before


def test_no_code_that_runs_in_training_is_left_out(small, tmp_path):
    """By watching a real run, with most options on."""
    chats = [[{"role": role, "content": f"<url> {role} {n}"} for role in "ab"] for n in range(60)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    words = *small, "data.path=chats.json", "ideas.bigram_rows=true", "model.ple=true", "model.doc_mask=true"
    parent = train(*words, "train.steps=1")
    job = job_of(*words, f"train.init_from={parent.path}", "optim=muon", "loss.ignore_roles=[a]", "train.steps=2")
    called, beside = set(), []

    def watch(frame, event, _):
        code = frame.f_code
        if event == "return" and beside and beside[-1] is frame:
            beside.pop()
        elif event == "call" and not beside and code.co_filename.startswith(str(source.PACKAGE)):
            if code.co_qualname.partition(".")[0] in identity.BESIDE_THE_RESULT:
                beside.append(frame)
            elif "library" not in code.co_filename:  # an idea has a fingerprint of its own
                called.add((Path(code.co_filename), code.co_qualname.partition(".")[0]))

    sys.setprofile(watch)
    try:
        train_here(job)
    finally:
        sys.setprofile(None)
    reached = source.reachable(identity.TRAINING_CODE, identity.BESIDE_THE_RESULT)
    covered = {(file, getattr(node, "name", "")) for (file, _), (node, _) in reached.items()}
    assert {"Muon", "RowAdagrad", "TrainingBatches", "masked_edges"} <= {name for _, name in called}
    assert {(file, name) for file, name in called - covered if not name.startswith("<")} == set()


def test_tokens_are_made_again_when_their_code_changes(small, edit_lm):
    def folder():
        config = config_of(*small)
        return corpus.prepare(config.data, config.tokenizer).train.filename

    before = folder()
    edit_lm("data/splitting/split.py", '"""Divides', '"""Splits')
    assert folder() == before
    edit_lm("data/splitting/held_out.py", "FEW_DOCUMENTS = 10", "FEW_DOCUMENTS = 11")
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
