"""Cross-entropy with z-loss, straight from hidden states, holding one chunk of logits at a time."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lm.ops import IGNORE
from lm.ops.linear import quick_linear

HeadFunction = Callable[[Tensor], Tensor]
# Adds up the loss of some rows' logits, given each row's right column, and returns its gradient.
ChunkTerms = Callable[[Tensor, slice, Tensor], Tensor]


@dataclass(frozen=True)
class Chunk:
    """Some of a step's tokens, one to a row."""

    logits: Tensor  # (tokens, vocab_size)
    targets: Tensor
    losses: Tensor  # each token's: the cross-entropy, or what an earlier idea made of it


class LossTerms(NamedTuple):
    total: Tensor  # the only one of the three with a gradient
    cross_entropy: Tensor
    z_term: Tensor


def chunk_kernel(logits: Tensor, targets: Tensor, z_loss: float, shares: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return a chunk's two summed loss terms, and their gradient, which overwrites the logits."""
    counted = (targets != IGNORE if shares is None else shares)[:, None].float()
    index = targets.clamp(min=0)[:, None]
    scores = logits.float()
    chosen = scores.gather(1, index)
    peak = scores.amax(1, keepdim=True)
    mass = scores.sub_(peak).exp_().sum(1, keepdim=True)
    log_mass = peak + mass.log()
    sums = torch.stack(((log_mass - chosen) * counted, z_loss * log_mass.square() * counted)).sum((1, 2))
    gradient = scores.mul_((1 + 2 * z_loss * log_mass) * counted / mass)
    if torch.compiler.is_compiling():  # a comparison fuses into the same pass; a scatter does not
        gradient = gradient - (torch.arange(logits.size(1), device=logits.device) == index) * counted
    else:
        gradient.scatter_add_(1, index, -counted)
    return sums, gradient.to(logits.dtype)


def sample_columns(targets: Tensor, vocab_size: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Choose `count` tokens for a sampled softmax (Jean et al. 2015): the targets, and others at random.

    It also returns the log of each one's importance weight, which keeps the sum over the vocabulary right on average,
    and each target's place among them.
    """
    ids = targets.clamp(min=0)
    ranks = torch.rand(vocab_size, device=targets.device).index_fill_(0, ids, 2)
    ranks, columns = ranks.topk(count, sorted=False)
    drawn = ranks < 2
    drawn_count = drawn.sum()
    stands_for = (vocab_size - count + drawn_count) / drawn_count.clamp(min=1)
    places = columns.new_zeros(vocab_size).index_copy_(0, columns, torch.arange(count, device=targets.device))
    return columns, stands_for.log().where(drawn, 0), places[ids].where(targets != IGNORE, IGNORE)


def _with_matrix(
    hidden: Tensor,
    head: Tensor,
    trained: Tensor,
    targets: Tensor,
    chunks: list[slice],
    terms: ChunkTerms,
    sampled: int | None,
) -> list[Tensor | None]:
    """Return the gradients of the hidden states and of `trained`, which is the head or its last rows.

    With `sampled`, each chunk uses so many of the head's rows.
    """
    device = head.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.dtype
    hidden_grad = torch.empty_like(hidden)
    head_grad = torch.zeros_like(trained, dtype=torch.float32)
    first = len(head) - len(trained)
    product = quick_linear if first else F.linear
    hidden = hidden.to(dtype)
    matrix = head if sampled else head.to(dtype)
    for rows in chunks:
        if sampled:
            columns, log_weights, places = sample_columns(targets[rows], len(head), sampled)
            matrix = head.index_select(0, columns).to(dtype)
            logits_grad = terms(torch.addmm(log_weights.to(dtype), hidden[rows], matrix.T), rows, places)
        else:
            logits_grad = terms(product(hidden[rows], matrix), rows, targets[rows])
        if sampled and len(trained):
            own = columns >= first if first else slice(None)
            head_grad.index_add_(0, columns[own] - first, (logits_grad[:, own].T @ hidden[rows]).float())
        elif dtype == head_grad.dtype:
            head_grad.addmm_(logits_grad[:, first:].T, hidden[rows])
        else:
            head_grad += logits_grad[:, first:].T @ hidden[rows]
        hidden_grad[rows] = product(logits_grad, matrix.T)
        del logits_grad  # or it would live on beside the next chunk
    return [hidden_grad, head_grad]


def _through_function(
    hidden: Tensor,
    head: HeadFunction,
    weights: Sequence[Tensor],
    targets: Tensor,
    chunks: list[slice],
    terms: ChunkTerms,
) -> list[Tensor | None]:
    """Return the gradients for any head that treats each row alone. Autograd runs through it once for each chunk."""
    hidden_grad = torch.empty_like(hidden)
    totals: dict[int, Tensor] = {}
    for rows in chunks:
        with torch.enable_grad():
            states = hidden[rows].detach().requires_grad_()
            logits = head(states)
        # A copy: the kernel overwrites it, and the head's last step may need its own output.
        logits_grad = terms(logits.detach().clone(), rows, targets[rows])
        hidden_grad[rows], *grads = torch.autograd.grad(logits, [states, *weights], logits_grad, allow_unused=True)
        for index, grad in enumerate(grads):
            if grad is not None:
                totals[index] = totals[index] + grad if index in totals else grad
    return [hidden_grad, *map(totals.get, range(len(weights)))]


class _WithGradients(torch.autograd.Function):
    """Hands autograd a loss whose gradients, one for each of `inputs`, are already known."""

    @staticmethod
    def forward(ctx: Any, sums: Tensor, gradients: list[Tensor | None], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return sums.sum()

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(None if grad is None else grad * total_grad for grad in ctx.saved_tensors)


def chunked_loss(
    hidden: Tensor,
    head: Tensor | HeadFunction,
    targets: Tensor,
    *,
    z_loss: float,
    chunk_tokens: int,
    divisor: float | Tensor | None = None,
    kernel: Callable[..., tuple[Tensor, Tensor]] = chunk_kernel,
    weights: Iterable[Tensor] = (),
    shares: Tensor | None = None,
    sampled_tokens: int | None = None,
) -> LossTerms:
    """Return the mean loss over the targets that are not IGNORE, or its sum over `divisor` for part of a batch.

    `head` is a matrix, or a function from hidden states to logits that may use any of `weights`. `shares` says how
    much each target counts, and is 0 where that is IGNORE. With `sampled_tokens`, the loss is estimated from so many
    rows of the matrix. A matrix that has `last_rows` gets a gradient for those alone.
    """
    sampled = sampled_tokens if isinstance(head, Tensor) and (sampled_tokens or 0) < len(head) else None
    chunk_tokens = sampled or chunk_tokens  # so that there is room for all of a chunk's targets
    if divisor is None:
        divisor = (targets != IGNORE).sum().clamp(min=1)
    # The gradient is made here, before loss scaling can lift it into fp16's narrow range.
    device = hidden.device.type
    in_fp16 = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.float16
    hidden = (hidden.float() if in_fp16 else hidden).flatten(0, -2)
    targets = targets.flatten()
    chunks = [slice(start, start + chunk_tokens) for start in range(0, len(hidden), chunk_tokens)]
    sums = hidden.new_zeros(2, dtype=torch.float32)

    def terms(logits: Tensor, rows: slice, wanted: Tensor) -> Tensor:
        chunk_sums, logits_grad = kernel(logits, wanted, z_loss, None if shares is None else shares.flatten()[rows])
        sums.add_(chunk_sums)
        return logits_grad

    with torch.no_grad(), torch.autocast(device, enabled=False) if in_fp16 else nullcontext():
        if isinstance(head, Tensor):
            trained = getattr(head, "last_rows", head if head.requires_grad else head[:0])
            weights = [trained]
            gradients = _with_matrix(hidden, head, trained, targets, chunks, terms, sampled)
        else:
            weights = [weight for weight in weights if weight.requires_grad]
            gradients = _through_function(hidden, head, weights, targets, chunks, terms)
    return LossTerms(_WithGradients.apply(sums, gradients, hidden, *weights) / divisor, *(sums / divisor))


def edited_loss(
    hidden: Tensor,
    head: HeadFunction,
    targets: Tensor,
    edit: Callable[[Chunk], Tensor],
    *,
    z_loss: float,
    chunk_tokens: int,
    divisor: float | Tensor,
    shares: Tensor | None = None,
) -> LossTerms:
    """Return the loss with `edit(chunk)` for the cross-entropy. Each chunk is computed again for its gradient."""

    def sums(states: Tensor, wanted: Tensor, counted: Tensor) -> Tensor:
        logits = head(states).float()
        log_mass = logits.logsumexp(1)
        losses = log_mass - logits.gather(1, wanted[:, None])[:, 0]
        edited = edit(Chunk(logits, wanted, losses))
        return (torch.stack((edited, losses, z_loss * log_mass.square())) * counted).sum(1)

    shares = targets != IGNORE if shares is None else shares
    rows = hidden.flatten(0, -2), targets.flatten().clamp(min=0), shares.flatten().float()
    chunks = zip(*(part.split(chunk_tokens) for part in rows), strict=True)
    totals = torch.stack([checkpoint(sums, *chunk, use_reentrant=False) for chunk in chunks]).sum(0)
    edited, plain, z_term = totals / divisor
    return LossTerms(edited + z_term, plain.detach(), z_term.detach())
