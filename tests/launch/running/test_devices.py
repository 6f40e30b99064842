"""More than one device, with real CPU ranks on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
from helpers import alive, interrupted, job_of, losses_of, runs_in, same_weights, start, train, wait_until, weights_of

import lm
from lm.inference.scoring import windows
from lm.train import main
from lm.training.job import load_corpus

EXACT = (
    "model.dropout=0",
    "optim=adamw",
    "train.batch_size=8",
    "tokenizer.symbols=[<url>]",
    "loss.ignore_symbols=[<url>]",
)


def assert_agree(one, other):
    torch.testing.assert_close(weights_of(one), weights_of(other), atol=2e-5, rtol=0)
    for name in "train/loss", "train/grad_norm", "val/loss", "val/bpb":
        assert one.metrics()[-1][name] == pytest.approx(other.metrics()[-1][name], rel=1e-5)


def validation_of(count, small, folder):
    """Settings under which the validation text has `count` windows."""
    (folder / "val.txt").write_text("q" * (16 * count - 5))
    arguments = *small, *EXACT, "data.val_path=val.txt"
    assert len(windows(len(load_corpus(job_of(*arguments).config).val), 16)) == count
    return arguments


@pytest.mark.integration
def test_one_and_two_ranks_agree_as_jobs_of_a_sweep(small, tmp_path):
    main(["-m", *validation_of(7, small, tmp_path), "hardware.devices=1,2", "train.micro_batch_size=8,2"])
    first, *others = runs_in("runs/default")
    assert sorted(run.manifest().hardware["devices"] for run in (first, *others)) == [1, 1, 2, 2]
    for other in others:
        assert_agree(first, other)


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("srun", marks=pytest.mark.slow)])
@pytest.mark.integration
def test_two_nodes_agree_with_one_also_on_a_single_window(small, tmp_path, launcher):
    arguments = validation_of(1, small, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {**os.environ, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}

    def node(rank):
        if launcher == "torchrun":
            flags = f"--nnodes=2 --nproc-per-node=1 --node-rank={rank} --master-addr=127.0.0.1 --master-port={port}"
            command = *flags.split(), "-m", "lm.train", *arguments, "hardware.nodes=2"
            return start(*command, module="torch.distributed.run", env=shared)
        slurm = {"PROCID": rank, "NODEID": rank, "LOCALID": 0, "NTASKS": 2, "STEP_NUM_TASKS": 2, "NNODES": 2}
        slurm["NTASKS_PER_NODE"] = 1
        variables = {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        return start(*arguments, "hardware.nodes=2", env=shared | variables)

    nodes = [node(0), node(1)]
    outputs = [process.communicate(timeout=240)[0] for process in nodes]
    assert [process.returncode for process in nodes] == [0, 0], outputs
    assert ["Sample:" in output for output in outputs] == [True, False]
    assert_agree(job_of(*arguments, "hardware.nodes=2").folder, train(*arguments))


# Two private networks, joined by one virtual cable. Both vanish with the shell. Its arguments are torchrun's.
TWO_NETWORKS = """
unshare --net sleep 600 & far=$!
trap 'kill $far' EXIT
while [ "$(readlink /proc/$far/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
ip link add cable type veth peer name cable netns $far
plug() { $2 ip link set lo up; $2 ip address add $1/24 dev cable; $2 ip link set cable up; }
plug 192.0.2.1; plug 192.0.2.2 "nsenter --target $far --net"
torchrun="$PYTHON -m torch.distributed.run --nnodes=2 --nproc-per-node=1 --master-addr=192.0.2.1"
nsenter --target $far --net $torchrun --node-rank=1 "$@" & second=$!
$torchrun --node-rank=0 "$@"
wait $second
"""


@pytest.mark.slow
def test_two_nodes_on_separate_networks_agree_with_one(small, tmp_path):
    private = "unshare", "--map-root-user", "--net"
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*private, "true"]).returncode:
        pytest.skip("needs network namespaces, and iproute2")
    arguments = validation_of(7, small, tmp_path)
    script = "bash", "-ec", TWO_NETWORKS, "bash", "-m", "lm.train", *arguments, "hardware.nodes=2"
    variables = os.environ | {"PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "cable"}
    subprocess.run([*private, *script], env=variables, check=True, timeout=240)
    assert_agree(job_of(*arguments, "hardware.nodes=2").folder, train(*arguments))


@pytest.mark.integration
def test_two_ranks_that_are_stopped_resume_exactly(small):
    arguments = *small, "hardware.devices=2", "train.micro_batch_size=1", "train.steps=30"
    run = job_of(*arguments).folder
    with interrupted(lambda: len(run.metrics()) >= 3):
        lm.fit(*arguments)
    assert (run.checkpoint("last").exists(), run.has_result()) == (True, False)
    whole = train(*arguments, "run.name=whole")
    assert same_weights(train(*arguments), whole)
    assert losses_of(run) == losses_of(whole)


@pytest.mark.slow
def test_a_command_of_two_ranks_stops_them_together_and_leaves_no_process(small):
    arguments = *small, "hardware.devices=2", "train.micro_batch_size=1", "train.steps=60"
    run, process = job_of(*arguments).folder, start(*arguments)
    wait_until(lambda: len(run.metrics()) >= 3, process)
    family = process.children(recursive=True)
    process.send_signal(signal.SIGTERM)
    output = process.communicate()[0]
    assert (process.returncode, output.count("Stopped and saved")) == (143, 1), output
    assert "Traceback" not in output
    assert not alive(family)
    assert run.checkpoint("last").exists()
