"""Turning the failures of a training step that have a cure into advice."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from lm.errors import UserError
from lm.plugins.blame import blaming
from lm.training.job import Job
from lm.training.stepping.module import micro_batch_size

OUT_OF_MEMORY = "DefaultCPUAllocator", "out of memory", "bad_alloc"


@contextmanager
def with_advice(job: Job) -> Iterator[None]:
    own = f"Your code for {', '.join(key.removesuffix('._target_') for key in job.own_code.definitions)}"
    with blaming(own, only_own_lines=True) if job.own_code.definitions else nullcontext(), _lms_advice(job):
        yield


@contextmanager
def _lms_advice(job: Job) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or any(phrase in str(error) for phrase in OUT_OF_MEMORY):
            size = micro_batch_size(job.config, job.hardware.device)
            raise UserError(
                f"Out of memory. Lower train.micro_batch_size (now {size}), which keeps the batch as it is, or set "
                "train.recompute=true, or choose a smaller model or context. `lm inspect` estimates the need."
            ) from error
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            raise UserError(f"Compiling failed ({str(error).splitlines()[0]}). Set hardware.compile=false.") from error
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        for section in "callbacks", "loggers":
            if getattr(job.config, section) and f"/{section}/" in files[-1] and not isinstance(error, OSError):
                raise UserError(f"One of the {section} failed: {error} Correct its settings.") from error
        raise
