"""Runs written by earlier releases still open. The folders in formats/ are never made again: add one per version."""

import json
import shutil
from pathlib import Path

import pytest

import lm
from lm.reporting.answers import make_report
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model
from lm.train import main

FORMATS = Path(__file__).parents[1] / "formats"


@pytest.fixture(params=sorted(FORMATS.iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", ["sweep/finished", "sweep/finished/model", "sweep/finished/checkpoints/last.ckpt"])
def test_its_model_gives_the_same_logits(stored, path):
    model = lm.load(path)
    assert model.tokenizer.encode(stored["text"]) == stored["ids"]
    assert model.logits(stored["ids"])[-1, :8].tolist() == pytest.approx(stored["logits"], abs=1e-4)


def test_its_stopped_run_resumes_and_is_reported(stored):
    main(["run.resume=sweep/stopped"])
    assert RunFolder(Path("sweep/stopped")).result().val_bpb == pytest.approx(stored["resumed_val_bpb"], abs=1e-3)
    assert [effect.factor for effect in make_report(Path("sweep")).effects] == ["model.ple"]


def test_an_imported_model_gives_the_same_prompt_and_logits():
    stored = json.loads((FORMATS / "v3" / "expected.json").read_text(encoding="utf-8"))["imported"]
    model = lm.load(FORMATS / "v3" / "imported")
    assert model.tokenizer.chat_prompt(stored["chat"], "assistant") == stored["ids"]
    assert model.logits(stored["ids"])[-1, :8].tolist() == pytest.approx(stored["logits"], abs=1e-4)


def test_a_checkpoint_without_its_settings_names_them(tmp_path):
    shutil.copy(FORMATS / "v1" / "sweep" / "finished" / "checkpoints" / "last.ckpt", tmp_path)
    with pytest.raises(lm.UserError, match=r"config\.json is missing"):
        find_model(tmp_path / "last.ckpt")
