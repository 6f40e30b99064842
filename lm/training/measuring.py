"""What a job will cost: its memory, from steps on fake tensors that have no storage, and the time of real steps."""

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter as clock
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm.inference.scoring import losses_by_token, windows
from lm.model.context import Cache, Cursor
from lm.model.init import fresh_model, weightless_model
from lm.model.lora import add_adapters
from lm.model.transformer import Transformer
from lm.training.hardware import DTYPES, Ranks, synchronize, tune_process
from lm.training.job import Job, planned_corpus, training_batches
from lm.training.module import TrainingModule, explaining_failures, run_steps
from lm.training.objective import MicroBatch
from lm.training.recorder import windows_at_once
from lm.training.starting_model import starting_model


class _PeakMemory(TorchDispatchMode):
    """The most bytes that the tensors made inside have held at one time."""

    def __init__(self) -> None:
        super().__init__()
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        outputs = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(outputs):
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
                self.peak = max(self.peak, sum(self.live.values()))
        return outputs


def model_to_count(job: Job, vocab_size: int) -> Transformer:
    """Make the job's model without weights, unless ideas need some to edit."""
    if ideas := job.own_code.ideas:
        return ideas.applied_to(fresh_model(job.config.model, vocab_size, seed=ideas.seed))
    return weightless_model(job.config.model, vocab_size)


def _peak_bytes(job: Job, vocab_size: int, work: Callable[[Transformer], None]) -> int | None:
    """Return the peak bytes of `work`. It is None if the user's code needs real values, or a GPU is unusable."""
    model = model_to_count(job, vocab_size)
    if rank := job.config.train.lora:
        add_adapters(model, rank, seed=0, known_tokens=vocab_size)
    weights = model.state_dict()
    own = bool(job.own_code.definitions or job.config.model.published)
    try:
        with FakeTensorMode(allow_non_fake_inputs=own), _PeakMemory() as memory:
            fakes = {name: torch.empty(w.shape, dtype=w.dtype, device=job.device) for name, w in weights.items()}
            model.load_state_dict(fakes, assign=True)
            work(model)
            return memory.peak
    except Exception as error:
        beside_a_gpu = torch.backends.cuda.is_built() and job.device == "cpu"
        if own or (beside_a_gpu and isinstance(error, RuntimeError)):
            return None
        raise


def rehearse_step(module: TrainingModule, parts: list[MicroBatch]) -> None:
    """Take one step in Lightning's order, since its Trainer cannot run on tensors without storage."""
    hardware = module.job.hardware
    module.optimizer.zero_grad()
    for part in parts:
        with torch.autocast(hardware.device, DTYPES[hardware.precision], enabled=hardware.precision != "fp32"):
            loss = module.training_step(part)
        (loss / len(parts)).backward()
    module.on_before_optimizer_step(module.optimizer)
    module.optimizer.step()


def training_memory(job: Job, vocab_size: int) -> int | None:
    """Estimate the bytes of tensors that uncompiled training needs on one device."""

    def two_steps(model: Transformer) -> None:  # The optimizer's state exists only from the second step.
        module = TrainingModule(model, replace(job, compile=False, model_facts=replace(job.model_facts, draws=False)))
        module.set_sparse(False)  # Without values, it is not known which rows a batch touches.
        ids = torch.zeros(job.micro_batch_size, job.config.model.context, dtype=torch.long, device=job.device)
        for parts in 1, min(2, job.micro_batches_per_step):
            rehearse_step(module, [MicroBatch(ids, ids, divisor=1.0, dropout_seed=0)] * parts)

    return _peak_bytes(job, vocab_size, two_steps)


def inference_memory(job: Job, vocab_size: int) -> int | None:
    """Estimate the bytes of tensors needed to generate from a batch of prompts that fill the context."""
    context = job.config.model.context

    @torch.no_grad()
    def read_prompts(model: Transformer) -> None:
        ids = torch.zeros(job.config.train.batch_size, context, dtype=torch.long, device=job.device)
        cursor = Cursor(Cache(context), ids) if job.model_facts.cacheable else None
        model.eval().predict(ids, cursor=cursor).logits(last=1)

    return _peak_bytes(job, vocab_size, read_prompts)


LAP_SECONDS = 0.25
ENDLESS = 10**9


class Stopwatch(Callback):
    """Times a job's real training loop, a few steps (a lap) at a time. It saves nothing."""

    def __init__(self, job: Job, threads: int) -> None:
        self.job = job
        self.threads = job.config.hardware.threads or threads
        self.corpus = planned_corpus(job)
        self.batches = training_batches(job.config, self.corpus)
        model = starting_model(job, self.corpus.tokenizer, warm=False)
        self.module = TrainingModule(model, replace(job, steps=ENDLESS))
        self.lap_steps = 2
        self.lap_steps = math.ceil(LAP_SECONDS / self.lap())  # This first lap compiles, and fills the caches.

    def lap(self) -> float:
        """Return the seconds for one step. A lap's first step follows another job's, so it is not counted."""
        self.next_reading = self.module.steps_done + 1
        self.readings: list[float] = []
        tune_process(self.threads)
        with explaining_failures(self.job):
            run_steps(self.module, self.batches, self, Ranks())
        self.module.loss_terms.clear()
        began, ended = self.readings
        return (ended - began) / self.lap_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if self.module.steps_done == self.next_reading:
            synchronize(self.job.device)
            self.readings.append(clock())
            self.next_reading += self.lap_steps
            trainer.should_stop = len(self.readings) == 2

    def validation_seconds(self) -> float:
        model = self.module.model.to(self.job.device)
        every_window = windows(len(self.corpus.val), model.max_length)
        sample = every_window[: windows_at_once(self.job)]
        began = clock()
        losses_by_token(model, self.corpus.val, sample, len(sample))
        return (clock() - began) * len(every_window) / len(sample) / self.job.config.hardware.ranks
