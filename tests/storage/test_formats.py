"""Runs written by each release still open. The folders in formats/ are never made again: add one per version.

To keep them small, the proxy runs and the trials have no weights, and the searched runs have no checkpoints.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import runs_in

import lm
from lm.config.expand import expand
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model
from lm.storage.sweep_record import read_sweep_record
from lm.train import main

FORMATS = Path(__file__).parents[1] / "formats"


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def only(*versions):
    return pytest.mark.parametrize("stored", versions, indirect=True)


def first_logits(model, ids):
    return pytest.approx(model.logits(ids)[-1, :8].tolist(), abs=1e-4)


@pytest.fixture(params=sorted(path.name for path in FORMATS.iterdir()))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMATS / request.param, tmp_path / "stored"))
    return read("expected.json")


@pytest.mark.parametrize("path", ["sweep/finished", "sweep/finished/model", "sweep/finished/checkpoints/last.ckpt"])
def test_its_model_gives_the_same_logits(stored, path):
    model = lm.load(path)
    assert model.tokenizer.encode(stored["text"]) == stored["ids"]
    assert stored["logits"] == first_logits(model, stored["ids"])


def test_its_stopped_run_resumes_and_is_reported(stored):
    main(["run.resume=sweep/stopped"])
    assert RunFolder(Path("sweep/stopped")).result().val_bpb == pytest.approx(stored["resumed_val_bpb"], abs=1e-3)
    assert lm.report("sweep").effects.factor.tolist() == ["model.ple"]


@only("v5")
def test_a_crash_in_a_validation_is_read_and_that_validation_is_made_up(stored):
    run = RunFolder(Path("sweep/stopped"))
    assert run.crashed()
    assert "Out of memory" in run.failure().message
    main(["run.resume=sweep/stopped"])
    assert [row["step"] for row in run.metrics() if "val/bpb" in row] == [2, 4]
    assert run.failure() is None


@only("v3")
def test_an_imported_model_gives_the_same_prompt_and_logits(stored):
    expected = stored["imported"]
    model = lm.load("imported")
    assert model.tokenizer.chat_prompt(expected["chat"], "assistant") == expected["ids"]
    assert expected["logits"] == first_logits(model, expected["ids"])


@only("v5")
def test_a_model_that_transformers_computes_gives_the_ids_and_logits_of_its_original(stored):
    expected = stored["imported"]
    model = lm.load("imported")
    assert model.model.config.arch == "transformers"
    assert model.tokenizer.encode(stored["text"]) == expected["ids"]
    assert expected["logits"] == first_logits(model, expected["ids"])


@only("v5")
@pytest.mark.parametrize("name", ["lora", "lora_of_imported"])
def test_a_checkpoint_of_adapters_finds_its_frozen_weights_and_resumes(stored, name):
    model = lm.load(f"{name}/checkpoints/last.ckpt")
    assert stored[name]["logits"] == first_logits(model, model.tokenizer.encode(stored["text"]))
    main([f"run.resume={name}"])
    assert RunFolder(Path(name)).result().val_bpb == pytest.approx(stored[name]["resumed_val_bpb"], abs=1e-3)


@only("v5")
def test_a_search_keeps_its_trials_its_ladder_and_its_measure(stored):
    written = read("searched/report.json")
    runs = runs_in("searched")
    assert [run.manifest().variant.role for run in runs if run.manifest().variant] == ["rung", "rung"]
    assert {run.manifest().variant.role for run in runs_in("searched/.trials")} == {"trial"}
    assert [search.trials for search in read_sweep_record(Path("searched")).rates] == [
        search["trials"] for search in written["rates"]
    ]

    values = [run.stored_measures()["confidence"].value for run in runs]
    for run in runs:
        (run.path / "measures.json").unlink()
    lm.report("searched", plugins=["measure.py"])
    assert [run.stored_measures()["confidence"].value for run in runs] == pytest.approx(values, rel=1e-4)
    report = read("searched/report.json")
    assert (report["score"], report["better"], report["rates"]) == ("confidence", "higher", written["rates"])
    assert report["effects"][0]["difference"] == pytest.approx(written["effects"][0]["difference"], abs=1e-5)


@only("v5")
def test_a_confirmation_has_the_searched_settings_and_fresh_seeds(stored):
    configs = [spec.config for spec in expand(["experiment=searched/confirm.yaml", "plugins=measure.py"]).specs]
    rates = [search["rate"] for search in read("searched/report.json")["rates"]]
    assert {(config.model.qk_norm, config.optim.lr) for config in configs} == {(False, rates[0]), (True, rates[1])}
    assert {config.seed for config in configs} == {2, 3, 4}


@only("v4", "v5")
def test_a_folder_of_proxy_runs_is_reported_with_the_same_sizes_and_effects(stored):
    def facts(report):
        return [(scale["parameters"], round(scale["effects"][0]["difference"], 6)) for scale in report["scales"]]

    written = read("proxies/report.json")
    Path("proxies/report.json").unlink()
    lm.report("proxies")
    report = read("proxies/report.json")
    assert len(facts(report)) >= 2
    assert facts(report) == facts(written)
    assert report["real"]["parameters"] == written["real"]["parameters"]


def test_a_checkpoint_without_its_settings_names_them(tmp_path):
    shutil.copy(FORMATS / "v1" / "sweep" / "finished" / "checkpoints" / "last.ckpt", tmp_path)
    with pytest.raises(lm.UserError, match=r"config\.json is missing"):
        find_model(tmp_path / "last.ckpt")
