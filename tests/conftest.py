import gc
import os
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from lm.launch.running.processes import defer_torchmetrics

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# Tests run side by side, on shapes too small to gain from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # each full collection walks through all of torch and transformers
defer_torchmetrics()


def pytest_configure(config):
    """transformers imports an export's code from a folder that it fixes when it is first imported."""
    modules = TemporaryDirectory()
    config.add_cleanup(modules.cleanup)
    os.environ["HF_MODULES_CACHE"] = modules.name


def pytest_collection_finish():
    gc.freeze()  # the libraries are imported by now, and their objects all stay


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def less_waiting():
    """No test cuts the power, or installs a package that brings Lightning a callback."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        connector = "lightning.pytorch.trainer.connectors.callback_connector"
        patch.setattr(f"{connector}._load_external_callbacks", lambda _: [])
        yield


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    from helpers import write_documents

    return write_documents(tmp_path_factory.mktemp("text"))


@pytest.fixture(autouse=True)
def quick_parts(request, monkeypatch):
    """Passes lm a launcher, a clock and figure formats that cost less. `@pytest.mark.real(...)` keeps lm's own."""
    from helpers import run_in_this_process, ticking_clock

    real = {part for mark in request.node.iter_markers("real") for part in mark.args}
    if "launcher" not in real and not any(map(request.node.get_closest_marker, ("slow", "gpu"))):
        monkeypatch.setattr("lm.launch.running.processes.run_in_worker", run_in_this_process)
        for module in "lm.train", "lm.launch.running.processes":
            monkeypatch.setattr(f"{module}.start_worker", lambda: None)
    if "clock" not in real:
        monkeypatch.setattr("lm.training.measuring.clock", ticking_clock())
    monkeypatch.setattr("lm.training.measuring.LAP_SECONDS", 1e-9)  # so that a lap has one step
    monkeypatch.setattr("lm.reporting.answers.FIGURE_FORMATS", ["svg"] if "figures" in real else [])
    monkeypatch.setattr("lm.training.fit.TIMED_TOKENS", 3)


@pytest.fixture
def small(text_folder, tmp_path, monkeypatch, request):
    """Settings for a run of a fraction of a second, from a working folder of its own."""
    from helpers import SMALL

    monkeypatch.chdir(tmp_path)
    # Most runs are validated only at their end. One that a test breaks into has the usual validations on its way.
    validations = ["train.eval_every=null"] if "in_step" in request.fixturenames else []
    return [*SMALL, *validations, f"data.path={text_folder}"]


@pytest.fixture(scope="session")
def trained_run(text_folder, tmp_path_factory):
    from helpers import SMALL, train

    settings = f"data.path={text_folder}", f"run.root={tmp_path_factory.mktemp('runs')}", "tokenizer.symbols=[<url>]"
    return train(*SMALL, *settings, "model.ple=true", "train.steps=60", "train.eval_every=15", "wandb.mode=offline")


@pytest.fixture
def in_step(monkeypatch):
    """Have something happen once, in the middle of a step's accumulation."""
    from lm.training.module import TrainingModule

    def arrange(step, event):
        original = TrainingModule.training_step

        def training_step(module, batch):
            if module.steps_done == step - 1:
                monkeypatch.setattr(TrainingModule, "training_step", original)
                event(module)
            return original(module, batch)

        monkeypatch.setattr(TrainingModule, "training_step", training_step)

    return arrange
