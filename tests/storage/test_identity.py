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
    edit_lm("model/layers.py", '"""The parts', '# A comment.\n"""The pieces')
    edit_lm("reporting/pages/tables.py", "def ", "def renamed_")
    edit_lm("training/recorder.py", "Training diverged", "The run has diverged")
    edit_lm("training/fit.py", "so the curves have a gap", "and {folder} has a gap")
    edit_lm("data/reading/formats.py", "HEADER_SEARCH_LINES = 20", "HEADER_SEARCH_LINES = 21")
    assert job_of(*small).id == before
    edit_lm("model/layers.py", "0.044715", "0.05")
    assert job_of(*small).id != before


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("ops/loss.py", "(1 + 2 * z_loss", "(1 + z_loss"),
        ("ops/loss.py", "from torch.utils.checkpoint import checkpoint", "from other import checkpoint"),
        ("ideas/apply.py", "in sorted(ideas)", "in list(ideas)"),
        ("inference/scoring.py", "stream_length - 1", "stream_length - 2"),
    ],
)
def test_an_edit_to_the_mathematics_changes_the_hash(edit_lm, file, old, new):
    before = identity.code_hash()
    edit_lm(file, old, new)
    assert identity.code_hash() != before


def test_a_path_that_has_moved_is_an_error_and_is_not_left_out():
    with pytest.raises(FileNotFoundError):
        source.code_digest("model", "elsewhere")


# These store, show or check. Or they count by a fingerprint of what they make, as tokens and plug-ins do.
BESIDE_THE_NUMBERS = (
    *("console", "errors", "files", "keys", "privacy", "schema", "source", "storage/", "launch/", "plugins/"),
    *("data/cache", "data/config", "data/count_model", "data/speakers", "data/summary", "data/tokenizers/"),
    *("ideas/library/", "ideas/chosen", "ideas/faults", "inference/generation"),
    *("training/callbacks", "training/process", "training/wandb_mirror"),
)


def test_no_code_that_runs_in_training_is_left_out(small, tmp_path):
    """By watching a real run, with most options on."""
    chats = [[{"role": role, "content": f"<url> {role} {n}"} for role in "ab"] for n in range(60)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    words = *small, "data.path=chats.json", "ideas.bigram_rows=true", "model.ple=true", "model.doc_mask=true"
    parent = train(*words, "train.steps=1")
    job = job_of(*words, f"train.init_from={parent.path}", "optim=muon", "loss.ignore_roles=[a]", "train.steps=2")
    called = set()

    def watch(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(source.PACKAGE)) and code.co_qualname[0] != "<":
            called.add((code.co_filename, code.co_qualname.partition(".")[0]))

    sys.setprofile(watch)
    try:
        train_here(job)
    finally:
        sys.setprofile(None)
    files = {name: Path(file).relative_to(source.PACKAGE).as_posix() for file, name in called}
    for name in "Muon", "RowAdagrad", "TrainingBatches", "LossMask", "TrainingModule", "losses_by_token":
        assert files[name].startswith(identity.NUMERICAL_CODE), name
    ran = {Path(file).relative_to(source.PACKAGE).as_posix() for file, _ in called}
    assert {file for file in ran if not file.startswith(identity.NUMERICAL_CODE + BESIDE_THE_NUMBERS)} == set()


def test_tokens_are_made_again_when_their_code_changes(small, edit_lm):
    def folder():
        config = config_of(*small)
        return corpus.prepare(config.data, config.tokenizer).train.filename

    before = folder()
    edit_lm("data/split.py", '"""Dividing', '"""Splits')
    assert folder() == before
    edit_lm("data/split.py", "FEW_DOCUMENTS = 10", "FEW_DOCUMENTS = 11")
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
