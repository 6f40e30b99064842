"""However a job ends without a result, it counts against its arm, unless the user stopped it."""

import json
import signal
from pathlib import Path

import pytest
from helpers import job_of

import lm
from lm.errors import Interrupted, Stopped
from lm.launch.running.launchers import trying_again
from lm.reporting import analyse
from lm.storage.folder import RunFolder
from lm.storage.records import Failure

CALLBACK = """
import os, signal, sys
from pathlib import Path
import lightning

class Trouble(lightning.Callback):
    def on_train_batch_start(self, trainer, module, *_):
        seed = module.job.config.seed
        if Path("cured").exists():
            return
        if seed == 0:
            os._exit(0)
        if seed == 1:
            sys.exit(0)
        if seed == 2:
            os.kill(os.getpid(), signal.SIGTERM)
"""
IDEA = """
import multiprocessing
import lm

@lm.idea
def early(model):
    if multiprocessing.parent_process():  # in the job, before its manifest is written, and not while it is planned
        raise RuntimeError("no such table")
    next(model.parameters()).data.add_(0.1)
"""


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_an_exit_without_a_result_is_a_crash_and_a_stop_is_none(small):
    Path("trouble.py").write_text(CALLBACK)
    words = *small, "seed=0,1,2,3", "callbacks.trouble._target_=trouble.Trouble"
    with pytest.raises(lm.UserError, match=r"3 of 4 jobs failed.*ended with no result"):
        lm.sweep(*words)
    statuses = {fate.seed: fate.status for fate in analyse(Path("runs/default")).statuses}
    assert statuses == {0: "crashed", 1: "crashed", 2: "missing", 3: "finished"}
    Path("cured").touch()
    assert list(lm.sweep(*words).runs.status) == ["finished"] * 4


@pytest.mark.integration
@pytest.mark.real("launcher")
def test_a_crash_before_the_manifest_counts_without_the_sweeps_record(small):
    Path("early.py").write_text(IDEA)
    with pytest.raises(lm.UserError, match="2 of 4 jobs failed"):
        lm.sweep(*small, "plugins=early.py", "ideas.early=false,true", "seed=0,1")
    Path("runs/default/sweep.json").unlink()
    report = analyse(Path("runs/default"))
    [effect] = report.effects
    assert effect.verdict == "hurts"
    assert effect.note.startswith("it crashed on 2 of 2 seeds")
    assert sum("no such table" in run.detail for run in report.statuses) == 2


def test_a_crash_stands_when_the_sweep_is_stopped_before_its_next_try_ends(small):
    job = job_of(*small)
    job.folder.write(failure := Failure(diverged=False, step=None, message="KeyError: 1"))
    with pytest.raises(Stopped), trying_again([job]):  # noqa: PT012
        assert job.folder.status() == "unfinished"
        raise Stopped(signal.SIGINT)
    assert job.folder.failure() == failure


def test_the_kind_of_error_tells_a_crash_from_an_interruption_whatever_its_words(tmp_path):
    run = RunFolder(tmp_path)
    run.note_failure(Interrupted("Any words."))
    assert (run.status(), run.crashed()) == ("failed", False)
    run.note_failure(lm.UserError("A file that your code reads is empty."))
    assert (run.status(), run.crashed()) == ("failed", True)


@pytest.mark.parametrize(
    ("message", "crashed"),
    [
        ("The training process got SIGTERM. Stopped. Repeat the command to go on.", False),
        ("The text or lm's source was edited after this job was planned. Repeat the command.", False),
        ("A file that your code reads was edited after this job was planned: a.txt. Repeat the command.", False),
        ("The training process was killed by SIGKILL. If memory ran out, lower train.micro_batch_size.", True),
    ],
)
def test_a_failure_of_format_1_keeps_its_meaning(tmp_path, message, crashed):
    stored = {"format_version": 1, "diverged": False, "step": None, "message": message}
    (tmp_path / "failure.json").write_text(json.dumps(stored))
    assert RunFolder(tmp_path).crashed() == crashed
