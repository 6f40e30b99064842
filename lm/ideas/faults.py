"""What can be wrong with a model that ideas have changed. Each finder returns the fault in words, or None."""

import itertools
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from lm.ideas.apply import usual_treatments
from lm.ideas.probe import Probe, WithoutDropout, gap
from lm.model.cache import Cache

# Shares of the largest logit. Routing tokens or an FFT moves earlier logits by about 1e-6; anything else, by nothing.
LEAK = 2e-5
KERNEL_ROUNDING = 3e-4  # between passes of other shapes
GRADIENT_ROUNDS = 8


def leak_now(probe: Probe) -> str | None:
    """With the weights as they are."""
    for training, seed in (False, 0), (True, 1):
        ids, others = probe.ids(seed), probe.ids(seed + 2)
        with WithoutDropout():
            logits = probe.run(ids, training).logits.detach()
            for cut in sorted({1, probe.length // 2 + 1, probe.length - 1} & {*range(1, probe.length)}):
                changed = torch.where(others == ids, (ids + 1) % probe.model.vocab_size, others)
                changed[0, :cut] = ids[0, :cut]
                if gap(logits[0, :cut], probe.run(changed, training).logits[0, :cut]) > LEAK:
                    changed[0] = ids[0]
                    across = gap(logits[0], probe.run(changed, training).logits[0]) > LEAK
                    return _leak_in_words(across, training)
    return None


def _leak_in_words(across_rows: bool, training: bool) -> str:
    seen = "later tokens, through the other rows of its batch" if across_rows else "later tokens"
    return (
        f"lets a position see {seen}{' in training' * training}, so its score would be too good to be true. Look for a "
        "mean, norm, roll or convolution over time or over the batch, and use context.earlier(x, steps) to look back."
    )


def leak(probe: Probe) -> str | None:
    for size in 1, -1:
        with probe.shaken(0, size):
            if found := leak_now(probe):
                return found
    return leak_now(probe)


def unusable_output(probe: Probe) -> str | None:
    model, ids = probe.model, probe.ids(0)
    probe.run(ids[:1, : max(1, probe.length // 3)], training=False)  # validation and generation have any length
    for training in False, True:
        first = probe.run(ids, training)
        if first.logits.shape != (*ids.shape, model.vocab_size):
            return f"gives logits of shape {tuple(first.logits.shape)}. Give model.head one output for each token."
        if not all(value.isfinite().all() for value in (first.logits, *first.losses)):
            return (
                "gives numbers that are not finite before any training. Look for a division by zero or a log of zero."
            )
        if any(not term.requires_grad for term in first.losses if training):
            return "adds a loss that no parameter can change. Compute it without .detach(), .item() or counting alone."
    with probe.shaken(0):
        if any(gap(*(probe.run(ids, training).logits for _ in "12")) > LEAK for training in (False, True)):
            return (
                "gives other results when it is run twice, so a run could not be repeated or resumed. Draw random "
                "numbers with torch, and keep what changes in a buffer (register_buffer)."
            )
        with torch.no_grad():
            hidden = model.eval()(ids)
            if gap(model.logits(hidden)[0, :1], model.logits(hidden[0, :1])) > KERNEL_ROUNDING:
                return "lets model.head see later tokens. The head must treat each position alone."
    return None


def dead_parameter(probe: Probe) -> str | None:
    """As training would: a weight moves only once it has had a gradient, which may then open the way to others."""
    weights = {name: weight for name, weight in probe.model.named_parameters() if weight.requires_grad}
    if not weights:
        return "leaves the model with nothing to train. Keep requires_grad on for some parameter."
    alive: set[str] = set()
    routed = False
    for round in range(GRADIENT_ROUNDS):
        with probe.shaken(round // 2, (-1) ** round, only=alive):
            ids = probe.ids(round)
            loss = probe.run(ids, training=True).loss(ids)
            if (
                round == 0
                and (stray := next((leaf for leaf in _leaves(loss) if leaf not in {*weights.values()}), None))
                is not None
            ):
                return (
                    f"uses a parameter of shape {tuple(stray.shape)} that is not part of the model, so it would "
                    "never be trained or saved. Make it an attribute of a module in the model, with nn.ModuleList in "
                    "place of a list."
                )
            gradients = (
                torch.autograd.grad(loss, list(weights.values()), allow_unused=True) if loss.requires_grad else []
            )
        reached = {
            name
            for name, grad in zip(weights, gradients, strict=False)
            if grad is not None and grad.to_dense().ne(0).any()
        }
        if any(grad is not None and grad.is_sparse for grad in gradients):
            return "has a sparse gradient, which the optimizers do not take. Leave out sparse=True."
        routed, alive = routed or bool(alive - reached), alive | reached
        if alive == weights.keys():
            return None
    # A router may never have picked one of many experts on so few tokens.
    excused = {_without_indices(name) for name in alive} if routed else set()
    own = {name for names in probe.model.additions.ideas.values() for name in names}
    dead = sorted(
        (name for name in weights if name not in alive and _without_indices(name) not in excused),
        key=lambda name: name not in own,
    )
    if not dead:
        return None
    return (
        f"leaves a parameter that can never get a gradient: {dead[0]}{f' and {len(dead) - 1} more' * (len(dead) > 1)}. "
        "It is unused, detached, or multiplied by something that stays zero. Use it, remove it, or freeze it with "
        "requires_grad_(False)."
    )


def _without_indices(name: str) -> str:
    """But with its layer's."""
    return re.sub(r"(?<!blocks)\.\d+\b", "", name)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting, seen = [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if isinstance(leaf := getattr(node, "variable", None), torch.nn.Parameter):
                yield leaf


def are_alike(one: Probe, other: Probe) -> bool:
    """Whether the two would train to the same result, bit for bit."""
    if _weights(one) != _weights(other):
        return False
    ids = one.ids(1)
    for size, training in itertools.product((0, 1, 100), (False, True)):  # a limit may only act on large values
        with one.shaken(0, size, by_shape=True), other.shaken(0, size, by_shape=True):
            outcomes = [_outcome(probe, ids, training) for probe in (one, other)]
        if outcomes[0] != outcomes[1]:
            return False
    return True


def _weights(probe: Probe) -> list[str]:
    model, usual = probe.model, usual_treatments(probe.model)
    return sorted(
        repr((_checksum(weight), weight.requires_grad, model.additions.treatments.get(name, usual[weight])))
        for name, weight in model.named_parameters()
    )


def _outcome(probe: Probe, ids: Tensor, training: bool) -> list[object]:
    done, gradients = probe.run(ids, training), tuple[Tensor, ...]()
    if training:
        weights = [weight for weight in probe.model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(done.loss(ids), weights, materialize_grads=True)
    return [_checksum(done.logits), done.kept_state, sorted(map(_checksum, gradients))]


def _checksum(values: Tensor) -> int:
    return hash((values.detach().float().nan_to_num() + 0).numpy().tobytes())  # adding 0 makes -0.0 into 0.0


def suits_the_cache(probe: Probe) -> bool:
    """Whether token by token, and beside padding, it gives what it gives for the whole text at once."""
    ids, length = probe.ids(1), probe.length
    with probe.shaken(0):
        whole, cache = probe.run(ids, training=False).logits, Cache(length)
        cuts = sorted({0, length, *(cut for cut in (2, 3, 4, length - 2, length - 1) if 0 < cut < length)})
        padding = length // 3
        places = torch.arange(length, device=ids.device)[None] - padding
        try:
            pieces = [probe.run(ids[:, a:b], False, cache=cache).logits for a, b in itertools.pairwise(cuts)]
            padded = probe.run(ids.roll(padding, 1), False, mask=places >= 0, positions=places.clamp(min=0)).logits
        except Exception:  # it was written for whole texts, and is right for those
            return False
    return (
        max(gap(whole, torch.cat(pieces, 1)), gap(whole[:, : length - padding], padded[:, padding:])) <= KERNEL_ROUNDING
    )


def crosses_documents(probe: Probe) -> bool:
    ids, other, cut = probe.ids(0), probe.ids(2), probe.length // 2
    ids[:, cut] = probe.model.eod_id
    with probe.shaken(0):
        both = [probe.run(rows, False).logits[:, cut:] for rows in (ids, torch.cat((other[:, :cut], ids[:, cut:]), 1))]
    return gap(*both) > KERNEL_ROUNDING
