"""What a run will cost, before it starts: memory from a rehearsal without storage, and time from a few steps."""

import itertools
import statistics
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm.config.schema import Config
from lm.data.corpus import Corpus
from lm.inference.scoring import summed_loss, windows
from lm.model.cache import KVCache
from lm.model.init import fresh_model, weightless_model
from lm.model.transformer import Transformer
from lm.training.failures import with_advice
from lm.training.hardware import DTYPES, Hardware, synchronize, tune_process
from lm.training.job import Job, training_batches
from lm.training.module import MicroBatch, TrainingModule, micro_batch_size, micro_batches, micro_batches_per_step

TIMED_STEPS = 3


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


def _rehearse(config: Config, device: str, work: Callable[[Transformer], None]) -> int:
    shapes = weightless_model(config.model, config.tokenizer.vocab_size)
    sizes = {name: weight.shape for name, weight in shapes.state_dict().items()}
    with FakeTensorMode(), _PeakMemory() as memory:
        shapes.load_state_dict({name: torch.empty(size, device=device) for name, size in sizes.items()}, assign=True)
        work(shapes)
    return memory.peak


def _autocast(hardware: Hardware) -> AbstractContextManager[Any]:
    return torch.autocast(hardware.device, DTYPES[hardware.precision], enabled=hardware.precision != "fp32")


def first_step(module: TrainingModule, corpus: Corpus) -> list[MicroBatch]:
    config, device = module.config, module.hardware.device
    batches = micro_batches(training_batches(config, corpus), config, device, rank=0, start=0)
    parts = itertools.islice(batches, micro_batches_per_step(config, device))
    return [module.transfer_batch_to_device(part, module.model.head.device, 0) for part in parts]


def take_step(module: TrainingModule, parts: list[MicroBatch]) -> None:
    """One optimizer step without Lightning."""
    module.optimizer.zero_grad()
    for part in parts:
        with _autocast(module.hardware):
            loss = module.training_step(part)
        (loss / len(parts)).backward()
    module.on_before_optimizer_step(module.optimizer)
    module.optimizer.step()


def training_memory(config: Config, hardware: Hardware) -> int:
    """Bytes of tensors on one device, uncompiled."""

    def two_steps(model: Transformer) -> None:  # the optimizer's state exists from the second
        module = TrainingModule(model, config, hardware, steps=2, compile=False)
        module.configure_optimizers()
        shape = micro_batch_size(config, hardware.device), config.model.context
        ids = torch.zeros(shape, dtype=torch.long, device=hardware.device)
        for parts in 1, min(2, micro_batches_per_step(config, hardware.device)):
            take_step(module, [MicroBatch(ids, ids, 1.0, 0)] * parts)

    return _rehearse(config, hardware.device, two_steps)


def inference_memory(config: Config, hardware: Hardware) -> int:
    """Bytes of tensors to generate from a batch of prompts that fill the context."""

    @torch.no_grad()
    def read_prompts(model: Transformer) -> None:
        ids = torch.zeros(config.train.batch_size, config.model.context, dtype=torch.long, device=hardware.device)
        model.logits(model.eval()(ids, cache=KVCache(config.model, len(ids), model.head))[:, -1])

    return _rehearse(config, hardware.device, read_prompts)


def estimate_seconds(job: Job, corpus: Corpus) -> float:
    """Training and validation, from a few uncompiled steps on one device."""
    with with_advice(job):
        return _time_a_sample(job, corpus)


def _time_a_sample(job: Job, corpus: Corpus) -> float:
    config, device = job.config, job.hardware.device
    tune_process(config.hardware.threads or torch.get_num_threads())
    model = fresh_model(config.model, corpus.tokenizer.vocab_size, corpus.tokenizer.eod_id, seed=0).to(device)
    module = TrainingModule(model, config, job.hardware, job.steps, compile=False)
    module.configure_optimizers()
    parts = first_step(module, corpus)

    def seconds(work: Callable[[], object]) -> float:
        began = time.perf_counter()
        work()
        synchronize(device)
        return time.perf_counter() - began

    step = statistics.median([seconds(lambda: take_step(module, parts)) for _ in range(1 + TIMED_STEPS)][1:])
    every_window, size = windows(len(corpus.val), config.model.context), micro_batch_size(config, device)
    sample = every_window[:size]
    validation = seconds(lambda: summed_loss(model, corpus.val, sample, size)) * len(every_window) / len(sample)
    return job.steps * step + -(-job.steps // job.eval_every) * validation / config.hardware.ranks
