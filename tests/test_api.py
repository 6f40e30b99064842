"""`lm.fit`, `lm.sweep` and `lm.report`."""

import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from helpers import interrupted, job_of, losses_of, runs_in, train
from hydra import compose, initialize
from nbclient import NotebookClient

import lm
from lm.model import layers

NOTEBOOK = Path(__file__).parents[1] / "examples/own_idea.ipynb"


def test_importing_lm_loads_no_library():
    script = "import sys, lm; lm.idea, lm.fit; print({'torch', 'numpy', 'hydra', 'pandas'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_fit_gives_the_commands_run_and_leaves_the_caller_alone(small, capsys):
    state = torch.get_rng_state()
    with initialize(None, version_base="1.3"):
        run = lm.fit(*small, "ideas.short_conv=true")
        assert compose(overrides=["+mine=1"]).mine == 1
    assert torch.equal(state, torch.get_rng_state())
    assert "step 8/8" in capsys.readouterr().out
    same = train(*small, "ideas.short_conv=true")
    assert "already finished" in capsys.readouterr().out
    assert (run.folder, run.result["val_bpb"]) == (same.path.absolute(), same.result().val_bpb)
    assert run.result["flops"] == run.result["tokens"] * run.result["flops_per_token"]
    assert list(run.metrics["train/loss"]) == [loss for _, loss, _ in losses_of(same)]
    assert torch.equal(run.load().logits([4, 5]), lm.load(run.folder).logits([4, 5]))


@pytest.mark.parametrize(
    ("call", "words", "expected"),
    [
        (lm.fit, ["model.plee=true"], "model.ple"),
        (lm.fit, ["seed=0,1"], "lm.sweep"),
        (lm.fit, ["--nope"], "--nope"),
        (lm.fit, ["run.root=/proc/runs"], "/proc/runs"),
        (lm.fit, ["optim.lr=1e30"], "diverged"),
        (lm.sweep, ["run.dry=true"], "in a shell"),
        (lm.sweep, [["seed=0,1"]], "as text"),
    ],
)
def test_mistakes_raise(small, call, words, expected):
    with pytest.raises(lm.UserError, match=expected):
        call(*small, *words)


def test_a_monkeypatch_is_refused(small, monkeypatch):
    monkeypatch.setattr(layers.Block, "forward", lambda self, x, context: x)
    with pytest.raises(lm.UserError, match=r"Block has been replaced by code in .*test_api.py"):
        lm.fit(*small)


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_ctrl_c_saves_and_raises(small):
    arguments = *small, "train.steps=100000"
    run = job_of(*arguments).folder
    with interrupted(run.metrics):
        lm.fit(*arguments)
    assert run.checkpoint("last").exists()


@pytest.mark.integration
def test_the_example_notebook_runs(small):
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    [parameters] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])]
    parameters.source += f"\nsettings += {small!r}"
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": "."}}).execute()
    shown = {cell.source: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}
    assert "ideas.scaled_attention=true" in shown["report"][0].data["text/html"]

    report = lm.report("runs/own_idea", out="elsewhere")
    assert list(report.effects.seeds) == [3]
    assert sorted(report.arms.parameters.diff().dropna()) == [2]
    arm = next(run for run in runs_in("runs/own_idea") if run.config()["ideas"])
    assert lm.load(arm.path, plugins=arm.plugins / "scaled_attention.py").model.blocks[0].attention.scale != 0


@pytest.mark.integration
def test_training_starts_without_the_rest_of_torchmetrics_which_a_callback_can_still_use(small):
    script = """
import sys, torch, lm.train
lm.train.main(sys.argv[1:])
assert not {"transformers", "scipy.signal", "torchmetrics.functional"} & {*sys.modules}
from torchmetrics.classification import BinaryAccuracy
from torchmetrics import Accuracy
assert isinstance(Accuracy("binary"), BinaryAccuracy) and BinaryAccuracy()(torch.ones(2), torch.ones(2)) == 1
"""
    subprocess.run([sys.executable, "-c", script, *small], check=True)
