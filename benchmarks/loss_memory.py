"""The loss's peak memory, forward and backward, as the allocator reports it."""

import itertools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from lm.ops.loss import chunked_loss
from lm.training.objective import LOSS_CHUNK_TOKENS

WIDTH, VOCABULARY = 384, 12_288  # mini's


def peak_tensor_bytes(work: Callable[[], object]) -> int:
    """The most that `work` had allocated on the CPU at one time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def loss_bytes(tokens: int, *, chunked: bool) -> int:
    hidden, head = (torch.randn(rows, WIDTH).mul_(0.1).requires_grad_() for rows in (tokens, VOCABULARY))
    targets = torch.randint(VOCABULARY, (tokens,))

    def work() -> None:
        if chunked:
            chunked_loss(hidden, head, targets, z_loss=1e-4, chunk_tokens=LOSS_CHUNK_TOKENS["cpu"]).total.backward()
        else:
            F.cross_entropy(hidden @ head.T, targets).backward()

    return peak_tensor_bytes(work)
