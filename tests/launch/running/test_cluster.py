"""Against a stand-in for Slurm's squeue, and submitit's local mode, which signals as Slurm does."""

import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from helpers import as_soon_as, runs_in

from lm.errors import UserError
from lm.launch.running import launchers
from lm.train import main


@pytest.fixture
def squeue(tmp_path, monkeypatch):
    """Each call gives the next line of answers."""
    script = tmp_path / "squeue"
    script.write_text('#!/bin/sh\nhead -n 1 "$0.answers" && sed -i.old 1d "$0.answers"\n', encoding="utf-8")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setitem(launchers.POLL_SECONDS, "submitit_slurm", 0)
    for id in "7_0", "7_1":
        (folder := tmp_path / ".launch-earlier/.submitit" / id).mkdir(parents=True)
        (folder / f"{id}_submitted.pkl").touch()
    return tmp_path / "squeue.answers"


def test_jobs_of_an_earlier_command_are_waited_for(squeue, tmp_path, capsys):
    squeue.write_text("7_0 7_1 9\n7_1 9\n9\nnot asked\n", encoding="utf-8")
    launchers.wait_for_submitted(tmp_path, "submitit_slurm")
    assert squeue.read_text(encoding="utf-8") == "not asked\n"
    assert "7_0, 7_1" in capsys.readouterr().out


def test_nothing_is_submitted_while_the_queue_is_unknown(squeue, tmp_path):
    with pytest.raises(UserError, match="squeue gives no answer"):
        launchers.wait_for_submitted(tmp_path, "submitit_slurm")


@pytest.mark.slow
def test_a_lost_job_does_not_end_the_wait_and_a_pre_empted_one_goes_on_from_where_it_was(small, capsys):
    def submitted(seed):
        [run] = [run for run in runs_in("runs/default") if run.config()["seed"] == seed]
        files = Path("runs/default").glob(".launch-*/.submitit/*/*_submitted.pkl")
        controllers = [psutil.Process(pid) for pid in sorted(int(file.parent.name) for file in files)]
        return run, controllers[seed]

    def lose(controller):
        for process in controller, *controller.children(recursive=True):
            process.kill()

    def lose_one_and_pre_empt_the_other():
        (_, lost), (run, other) = submitted(0), submitted(1)
        lose(lost)
        other.children()[0].send_signal(signal.SIGUSR2)
        deadline = time.monotonic() + 120
        while "Resuming" not in run.log.read_text(encoding="utf-8") and time.monotonic() < deadline:
            time.sleep(0.1)
        lose(other)  # submitit has put it back in the queue, and it would never end

    def both_train():
        return len([run for run in runs_in("runs/default") if run.metrics()]) == 2

    endless = "train.steps=100000", "train.eval_every=100000", "hydra.launcher.timeout_min=5"
    with as_soon_as(both_train, lose_one_and_pre_empt_the_other), pytest.raises(SystemExit):
        main([*small, "-m", "seed=0,1", *endless, "hydra/launcher=submitit_local"])
    assert "2 of 2 jobs failed" in capsys.readouterr().err
    assert [run.checkpoint("last").exists() for run in runs_in("runs/default")] == [False, True]
    assert "Resuming from step" in runs_in("runs/default")[1].log.read_text(encoding="utf-8")
