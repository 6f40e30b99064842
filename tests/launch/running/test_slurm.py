"""Against a real Slurm of one node, which the test starts on loopback. Debian's packages: slurm-wlm and munge."""

import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from helpers import as_soon_as, losses_of, runs_in

from lm.launch.running import launchers
from lm.train import main

CAN_START = os.geteuid() == 0 and all(map(shutil.which, ["munged", "slurmctld", "slurmd", "sbatch"]))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_START, reason="needs Slurm's programs, and root")]

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture
def slurm(monkeypatch):
    def start(*command):
        daemon = stack.enter_context(subprocess.Popen(command))
        stack.callback(daemon.terminate)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))  # a socket's path must be short
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = one.getsockname()[1], other.getsockname()[1]
        host = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, ports=ports, folder=folder))
        (folder / "key").write_bytes(secrets.token_bytes(128))
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        monkeypatch.setitem(launchers.POLL_SECONDS, "submitit_slurm", 1)
        files = (f"--{name}-file={folder / name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: "idle" in output_of("sinfo", "--noheader", "--format=%T"))
        yield
        output_of("scancel", "--partition=all")
        wait_for(lambda: not output_of("squeue", "--noheader"))


def test_a_sweep_whose_job_is_cancelled_resumes_and_ends_as_one_left_alone(small, slurm, capsys):
    def is_training():
        return any(run.config()["seed"] == 0 and len(run.metrics()) > 5 for run in runs_in("runs/default"))

    def cancel_the_first():
        output_of("scancel", min(output_of("squeue", "--noheader", "--array", "--format=%i").split()))

    words = *small, "-m", "seed=0,1", "train.steps=400"
    with as_soon_as(is_training, cancel_the_first), pytest.raises(SystemExit, match="1"):
        main([*words, "hydra/launcher=submitit_slurm"])
    assert "1 of 2 jobs failed" in capsys.readouterr().err
    cancelled, other = runs_in("runs/default")
    assert (cancelled.checkpoint("last").exists(), cancelled.has_result(), other.has_result()) == (True, False, True)

    main([*words, "hydra/launcher=submitit_slurm"])
    assert "Resuming from step" in cancelled.log.read_text(encoding="utf-8")
    main([*words, "run.root=alone"])
    assert list(map(losses_of, runs_in("runs/default"))) == list(map(losses_of, runs_in("alone/default")))
