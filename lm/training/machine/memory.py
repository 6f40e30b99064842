"""The memory that a run will need, from a rehearsal without storage."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm.model.context import Cache, Cursor
from lm.model.init import fresh_model, weightless_model
from lm.model.transformer import Transformer
from lm.training.job import Job
from lm.training.machine.hardware import DTYPES
from lm.training.stepping.module import TrainingModule, micro_batch_size, micro_batches_per_step
from lm.training.stepping.objective import MicroBatch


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


def _rehearse(job: Job, vocab_size: int, work: Callable[[Transformer], None]) -> int | None:
    """Return the peak bytes of `work`. It is None if the user's code needs real values, or a GPU is unusable."""
    model = model_to_count(job, vocab_size)
    weights = model.state_dict()
    own = bool(job.own_code.definitions)
    try:
        with FakeTensorMode(allow_non_fake_inputs=own), _PeakMemory() as memory:
            empty = functools.partial(torch.empty, device=job.hardware.device)
            model.load_state_dict({name: empty(w.shape, dtype=w.dtype) for name, w in weights.items()}, assign=True)
            work(model)
            return memory.peak
    except Exception as error:
        beside_a_gpu = torch.backends.cuda.is_built() and job.hardware.device == "cpu"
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
    config = job.config
    device = job.hardware.device

    def two_steps(model: Transformer) -> None:  # the optimizer's state exists from the second
        module = TrainingModule(model, replace(job, compile=False, model_facts=replace(job.model_facts, draws=False)))
        module.set_sparse(False)  # which rows a batch touches is not known without values
        ids = torch.zeros(micro_batch_size(config, device), config.model.context, dtype=torch.long, device=device)
        for parts in 1, min(2, micro_batches_per_step(config, device)):
            rehearse_step(module, [MicroBatch(ids, ids, divisor=1.0, dropout_seed=0)] * parts)

    return _rehearse(job, vocab_size, two_steps)


def inference_memory(job: Job, vocab_size: int) -> int | None:
    """Estimate the bytes of tensors needed to generate from a batch of prompts that fill the context."""
    context = job.config.model.context

    @torch.no_grad()
    def read_prompts(model: Transformer) -> None:
        ids = torch.zeros(job.config.train.batch_size, context, dtype=torch.long, device=job.hardware.device)
        cursor = Cursor(Cache(context), ids) if job.model_facts.cacheable else None
        model.eval().predict(ids, cursor=cursor).logits(last=1)

    return _rehearse(job, vocab_size, read_prompts)
