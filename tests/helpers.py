"""What the tests share: made-up text, small models, and ways to run the trainer."""

import itertools
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from lm.config.command import parse
from lm.config.expand import expand
from lm.console import user_facing
from lm.errors import Stopped
from lm.launch.planning.planner import Planner
from lm.launch.running.processes import handling_stops, outcome_of, run_in_worker, stop_at_once
from lm.launch.single_run import run_one
from lm.model.config import ModelConfig
from lm.model.init import fresh_model
from lm.storage.folder import RunFolder

SMALL = [
    *("model.n_layers=2", "model.d_model=32", "model.n_heads=2", "model.context=16", "model.d_ple=8"),
    *("tokenizer.vocab_size=340", "train.steps=8", "train.batch_size=4", "train.log_every=1", "optim.warmup=2"),
    *("train.eval_every=1000", "hardware=cpu", "hardware.precision=fp32", "wandb.mode=disabled"),
]
WORDS = ["the cat", "a dog", "猫", "my neighbour"], ["sees", "likes", "が見る"], ["rain", "<url>", "海", "bread", "🌸"]


def write_documents(folder, count=30):
    rng = random.Random(0)
    for number in range(count):
        sentences = (" ".join(map(rng.choice, WORDS)) + f" {rng.randrange(100)}." for _ in range(12))
        (folder / f"{number}.txt").write_text("\n".join(sentences), encoding="utf-8")
    return folder


def small_model(vocab_size=50, **settings):
    """With perturbed weights: fresh ones are so small that they hide mistakes."""
    shape = {"n_layers": 2, "d_model": 16, "n_heads": 2, "context": 12, "d_ple": 4, "dropout": 0.0}
    model = fresh_model(ModelConfig(**shape | settings), vocab_size, seed=0)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn(weight.shape, generator=generator)
    return model.eval()


def random_ids(*shape, vocab_size=50):
    return torch.randint(1, vocab_size, shape, generator=torch.Generator().manual_seed(1))


def config_of(*arguments):
    [cell] = expand(list(arguments)).specs
    return cell.config


def job_of(*arguments):
    [cell] = expand(list(arguments)).specs
    return Planner().job(cell)


def train(*arguments):
    """As the command does, but without the sample that it ends with."""
    with user_facing(), handling_stops(stop_at_once):
        command = parse(arguments)
        return run_one(command.sweep(), command.text, may_train_here=True).folder


def run_in_this_process(task, stop, *waiting):
    """In place of the worker, which is left only the tasks that must run side by side."""
    if len(task.environments) > 1 or threading.current_thread() is not threading.main_thread():
        return run_in_worker(task, stop, *waiting)
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if task.log:
            task.log.parent.mkdir(parents=True, exist_ok=True)
            log = stack.enter_context(task.log.open("a", encoding="utf-8"))
            stack.enter_context(redirect_stdout(log))
            stack.enter_context(redirect_stderr(log))
        try:
            return pickle.loads(task.call)()
        except Stopped as error:
            stop(error.signal_number)  # the job shares this process with its owner, so the signal was for both
            return outcome_of(error)
        except Exception as error:
            return outcome_of(error)


def ticking_clock(seconds=0.02):
    """By this clock, whatever is timed takes that long."""
    return itertools.count(seconds, seconds).__next__


def runs_in(folder):
    return [RunFolder(file.parent) for file in sorted(Path(folder).glob("*/manifest.json"))]


def weights_of(run):
    return load_file(run.model / "model.safetensors")


def same_weights(one, other):
    ours, theirs = weights_of(one), weights_of(other)
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def losses_of(run):
    return [(row["step"], row["train/loss"], row.get("val/bpb")) for row in run.metrics()]


def start(*arguments, module="lm.train", **options):
    """In a process group of its own, as from a shell."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    return psutil.Popen([sys.executable, "-m", module, *arguments], **pipes, **options)


def wait_until(condition, process):
    deadline = time.monotonic() + 240
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def as_soon_as(condition, action):
    over = threading.Event()

    def watch():
        while not over.wait(0.005):
            if condition():
                return action()
        return None

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()


@contextmanager
def interrupted(condition):
    with as_soon_as(condition, lambda: os.kill(os.getpid(), signal.SIGINT)), pytest.raises(KeyboardInterrupt):
        yield


def kill_job():
    """The one that this process's worker is running. A new command would first spend seconds on its imports."""
    [job] = [
        job
        for child in psutil.Process().children()
        if "lm.launch.running.processes" in "".join(child.cmdline())
        for job in child.children()
    ]
    job.kill()


def alive(processes):
    """Those that do not end within seconds. A process closes its pipes a moment before it counts as ended."""

    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 5
    while (left := list(filter(running, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return left
