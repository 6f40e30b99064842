"""What can be wrong with a model that ideas have changed. Each finder returns the fault in words, or None."""

import itertools
import re
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lm.ideas.apply import parameter_groups
from lm.ideas.probe import (
    Probe,
    StandIn,
    WithoutDropout,
    WrongDeviceError,
    chunk_of,
    on_stand_in,
    progress_at,
    relative_error,
)
from lm.model.context import Cache, Context, Cursor
from lm.model.layers import Attention
from lm.plugins.loading import users_lines

# Shares of the largest logit. Routing tokens or an FFT moves earlier logits by about 1e-6; anything else, by nothing.
LEAK = 2e-5
KERNEL_ROUNDING = 3e-4  # between passes of other shapes
GRADIENT_ROUNDS, ROUNDS_WITH_CHANCE = 8, 32
AVERAGED_STEPS = 100


def leak_now(probe: Probe) -> str | None:
    """Find a position that sees later tokens, with the weights as they are."""
    draws = 4 if probe.varies else 1
    for training, seed in (False, 0), (False, 1), *((True, 1 + draw) for draw in range(draws)):
        ids, others = probe.ids(seed), probe.ids(seed + 2)
        others = torch.where(others == ids, (ids + 1) % probe.model.vocab_size, others)
        with WithoutDropout():
            logits = probe.run(ids, training, seed).logits.detach()
            for cut in sorted({1, probe.length // 2 + 1, probe.length - 1} & {*range(1, probe.length)}):
                changed = others.clone()
                changed[0, :cut] = ids[0, :cut]
                if relative_error(logits[0, :cut], probe.run(changed, training, seed).logits[0, :cut]) > LEAK:
                    changed[0] = ids[0]
                    across_rows = relative_error(logits[0], probe.run(changed, training, seed).logits[0]) > LEAK
                    how = ", through the other rows of its batch" if across_rows else ""
                    when = " in training" if training else ""
                    return (
                        f"lets a position see later tokens{how}{when}, so its score would be too good to be true. "
                        "Look for a mean, norm, roll or convolution over time or over the batch, and use "
                        "context.earlier(x, steps) to look back."
                    )
    return None


def mixes_rows(probe: Probe) -> str | None:
    """Find a later row that sees an earlier one. The other way round is a leak."""
    ids = probe.ids(0)
    changed = torch.stack((probe.ids(2)[0], ids[1]))
    with probe.perturbed(0):
        if relative_error(*(probe.run(rows, training=False).logits[1] for rows in (ids, changed))) > LEAK:
            return (
                "lets one row of a batch see another, so its score would depend on how the text is batched. The first "
                "dimension is the batch and the second is time: torch's recurrent layers need batch_first=True."
            )
    return None


def leak(probe: Probe) -> str | None:
    for size in 1, -1:
        with probe.perturbed(0, size):
            if found := leak_now(probe):
                return found
    return leak_now(probe)


def unusable_output(probe: Probe) -> str | None:
    model = probe.model
    ids = probe.ids(0)
    probe.run(ids[:1, : max(1, probe.length // 3)], training=False)  # validation and generation have any length
    for training in False, True:
        first = probe.run(ids, training)
        if first.logits.shape != (*ids.shape, model.vocab_size):
            return f"gives logits of shape {tuple(first.logits.shape)}. Give model.head one output for each token."
        if not all(value.isfinite().all() for value in (first.logits, *first.losses)):
            hint = "Look for a division by zero, a log of zero or a negative vote."
            return f"gives numbers that are not finite before any training. {hint}"
        if training and not all(term.requires_grad for term in first.losses):
            return "adds a loss that no parameter can change. Compute it without .detach(), .item() or counting alone."
    with probe.perturbed(0):
        if any(relative_error(*(probe.run(ids, training).logits for _ in "12")) > LEAK for training in (False, True)):
            return (
                "gives other results when it is run twice, so a run could not be repeated or resumed. Draw random "
                "numbers with torch, and keep what changes in a buffer (register_buffer)."
            )
        with torch.no_grad():
            _, rows, head = model.eval().predict(ids)
            if relative_error(head(rows)[0, :1], head(rows[0, :1])) > KERNEL_ROUNDING:
                return "lets model.head see later tokens. The head must treat each position alone."
    return None


def short_of_its_memory(probe: Probe) -> str | None:
    max_length = probe.model.config.max_length
    try:
        probe.run(probe.ids(0), training=False, positions=torch.arange(max_length - probe.length, max_length)[None])
    except IndexError:
        return "has no place for a position beyond model.context. Set model.memory=null."
    return None


def unusable_votes(probe: Probe) -> str | None:
    with probe.model.hooks.mixer.recording() as recorded:
        probe.run(probe.ids(1), training=False)
    if not all(expert.votes.any() for distributions in recorded for expert in distributions.experts):
        return "casts no vote on a text that repeats itself, so it would change nothing. Check what it returns."
    return None


def unusable_hook(probe: Probe) -> str | None:
    model = probe.model
    rounds = ROUNDS_WITH_CHANCE if model.hooks.batch else 1
    if _around_the_model(probe, rounds) != _around_the_model(probe, rounds):
        return "edits the same batch differently each time. Keep what changes in a buffer, or go by context.progress."
    batches = [probe.batch(seed) for seed in range(0, rounds, 2)]
    if not any(batch.weights.any() for batch in batches):
        return "gives every token a weight of 0, so nothing would be learnt. Keep some of batch.weights."
    given_away = sum(((batch.inputs == batch.targets) * batch.weights).sum() for batch in batches)
    if given_away > 0.9 * sum(batch.weights.sum() for batch in batches):
        return "gives each position its own target as input, so the model would only learn to copy. Keep them apart."
    if model.hooks.loss and not probe.draws:
        ids = probe.ids(0)
        logits = probe.run(ids, training=False).logits
        with probe.seeded(0):
            context = Context.of(ids, progress_at(0))
            both, first = (model.hooks.edited_losses(chunk_of(logits[:n], ids[:n]), context) for n in (2, 1))
        if relative_error(both[: len(first)], first) > KERNEL_ROUNDING:
            return "lets a token's loss depend on the others in its chunk. In edit_loss, treat each token alone."
    return None


def remembers_validation(probe: Probe) -> str | None:
    probe.run(probe.ids(2), training=False)  # another text than the one below
    before = behaviour(probe)
    with probe.seeded(0), torch.no_grad():
        probe.model.eval().predict(probe.ids(1)).logits()
        if behaves_otherwise(before, probe):
            return (
                "remembers the text that it is scored on, so its score would be too good to be true. "
                "Change buffers and weights only `if self.training`."
            )
    return None


def behaviour(probe: Probe) -> list[Tensor]:
    ids = probe.ids(1)
    trained = probe.run(ids, training=True)
    batch = probe.batch(0)
    return [probe.run(ids, training=False).logits, trained.logits, trained.loss(ids), *vars(batch).values()]


def behaves_otherwise(before: list[Tensor], probe: Probe) -> bool:
    return any(relative_error(one, other) > LEAK for one, other in zip(before, behaviour(probe), strict=True))


def stray_parameter(probe: Probe) -> str | None:
    ids = probe.ids(0)
    first, second = ({*_leaves(probe.run(ids, training=True).loss(ids))} - {*probe.model.parameters()} for _ in "12")
    if strays := [leaf for leaf in first if leaf in second or isinstance(leaf, nn.Parameter)]:
        return (
            f"uses a parameter of shape {tuple(strays[0].shape)} that is not part of the model, so it would never be "
            "trained or saved. Make it an nn.Parameter of a module in the model, once, with nn.ModuleList for a list."
        )
    return None


def wrong_device(probe: Probe, points_of_the_run: int = 1) -> str | None:
    """Find a tensor left on the CPU. The model must not have run, as a part may keep what it first makes."""
    try:
        with on_stand_in(probe.model):
            for seed in range(points_of_the_run):
                _train_once(probe, seed)
            probe.run(probe.ids(0), training=False)
        with StandIn():  # a run ends on the CPU
            probe.run(probe.ids(0), training=False)
    except WrongDeviceError as error:
        return (
            f"would fail on a GPU, where {error}. Make each tensor with device=x.device, keep a lasting one in a "
            f"buffer (register_buffer), and call .cpu() before numpy.{users_lines(error)}"
        )
    except Exception:  # the stand-in lacks something, such as autocast. The other checks find real errors.
        return None
    return None


def _train_once(probe: Probe, seed: int) -> None:
    """Run one backward pass. Its graph ends with this function, as torch cannot move weights that one holds."""
    ids = probe.batch(seed).inputs
    weights = [weight for weight in probe.model.parameters() if weight.requires_grad]
    torch.autograd.grad(probe.run(ids, training=True, seed=seed).loss(ids), weights, allow_unused=True)


def dead_parameter(probe: Probe) -> str | None:
    """Find a parameter that never gets a gradient. As in training, one that has had a gradient then moves."""
    weights = {name: weight for name, weight in probe.model.named_parameters() if weight.requires_grad}
    if not weights:
        return "leaves the model with nothing to train. Keep requires_grad on for some parameter."
    alive: set[str] = set()
    routed = False
    for seed in range(ROUNDS_WITH_CHANCE if probe.varies else GRADIENT_ROUNDS):
        with probe.perturbed(seed // 2, (-1) ** seed, only=alive):
            loss = probe.run(probe.ids(seed), True, seed).loss(probe.ids(seed))
            found = torch.autograd.grad(loss, list(weights.values()), allow_unused=True) if loss.requires_grad else []
        gradients = {name: gradient for name, gradient in zip(weights, found, strict=False) if gradient is not None}
        if any(gradient.is_sparse for gradient in gradients.values()):
            return "has a sparse gradient, which the optimizers do not take. Leave out sparse=True, and use by_rows."
        reached = {name for name, gradient in gradients.items() if gradient.ne(0).any()}
        routed |= bool(alive - reached)
        alive |= reached
        if alive == weights.keys():
            return None
    # A router may never have picked one of many experts on so few tokens.
    excused = {_without_indices(name) for name in alive} if routed else set()
    own = {name for names in probe.model.additions.ideas.values() for name in names}
    dead = [name for name in weights if name not in alive and _without_indices(name) not in excused]
    if not dead:
        return None
    first = next((name for name in dead if name in own), dead[0])
    more = f" and {len(dead) - 1} more" if len(dead) > 1 else ""
    return (
        f"leaves a parameter that can never get a gradient: {first}{more}. It is unused, detached, or multiplied by "
        "something that stays zero. Use it, remove it, or freeze it with requires_grad_(False)."
    )


def _without_indices(name: str) -> str:
    """Remove the indices from a parameter's name, except that of its layer."""
    return re.sub(r"(?<!blocks)\.\d+\b", "", name)


def _leaves(loss: Tensor) -> Iterator[Tensor]:
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf


def are_alike(one: Probe, other: Probe) -> bool:
    """Whether the two would train to the same result, bit for bit."""
    rounds = ROUNDS_WITH_CHANCE if one.model.hooks.batch or other.model.hooks.batch else 1
    if _weights(one) != _weights(other) or _around_the_model(one, rounds) != _around_the_model(other, rounds):
        return False
    ids = one.ids(1)
    seeds = range(ROUNDS_WITH_CHANCE)  # which also stand for points of the run
    # A limit may only act on large values.
    cases = [*itertools.product((0, 1, 100), (False, True), [0]), *((1, True, seed) for seed in seeds[1:])]
    with ExitStack() as restore:
        # Edited scores take another kernel, whose rounding would pass for an effect. So all take that one.
        for part in *one.model.modules(), *other.model.modules():
            if isinstance(part, Attention):
                restore.callback(setattr, part, "edits", part.edits)
                part.edits = nn.ModuleDict({"scores": nn.ModuleList(), **(part.edits or {})})
        for size, training, seed in cases:
            with one.perturbed(0, size, by_shape=True), other.perturbed(0, size, by_shape=True):
                if _outcome(one, ids, training, seed) != _outcome(other, ids, training, seed):
                    return False
    return True


def _weights(probe: Probe) -> list[str]:
    group_of = parameter_groups(probe.model)
    return sorted(repr((_checksum(weight), weight.requires_grad, how)) for weight, how in group_of.items())


def _around_the_model(probe: Probe, rounds: int) -> list[object]:
    """Describe the batches that it would train on, and how its weights would be averaged."""
    batches = [[*map(_checksum, vars(probe.batch(seed)).values())] for seed in range(rounds)]
    return [batches, [probe.model.hooks.share(step, step / AVERAGED_STEPS) for step in range(2, AVERAGED_STEPS + 1)]]


def _outcome(probe: Probe, ids: Tensor, training: bool, seed: int) -> list[object]:
    done = probe.run(ids, training, seed)
    weights = [weight for weight in probe.model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(done.loss(ids), weights, materialize_grads=True) if training else ()
    return [_checksum(done.logits), done.kept_state, sorted(map(_checksum, gradients))]


def _checksum(values: Tensor) -> int:
    return hash((values.detach().float().nan_to_num() + 0).numpy().tobytes())  # adding 0 makes -0.0 into 0.0


def suits_the_cache(probe: Probe) -> bool:
    """Whether token by token, and beside padding, it gives what it gives for the whole text at once."""
    ids = probe.ids(1)
    length = probe.length
    with probe.perturbed(0):
        whole = probe.run(ids, training=False).logits
        cache = Cache(length)
        cuts = sorted({cut for cut in (2, 3, 4, length - 2, length - 1) if 0 < cut < length})
        padding = length // 3
        places = torch.arange(length, device=ids.device)[None] - padding
        try:
            pieces = [probe.run(part, False, cursor=Cursor(cache, part)).logits for part in ids.tensor_split(cuts, 1)]
            padded = probe.run(ids.roll(padding, 1), False, mask=places >= 0, positions=places.clamp(min=0)).logits
        except Exception:  # it was written for whole texts, and is right for those
            return False
    gaps = (
        relative_error(whole, torch.cat(pieces, 1)),
        relative_error(whole[:, : length - padding], padded[:, padding:]),
    )
    return max(gaps) <= KERNEL_ROUNDING


def crosses_documents(probe: Probe) -> bool:
    ids, other = probe.ids(0), probe.ids(2)
    cut = probe.length // 2
    ids[:, cut] = probe.model.eod_id
    with probe.perturbed(0):
        both = [probe.run(rows, False).logits[:, cut:] for rows in (ids, torch.cat((other[:, :cut], ids[:, cut:]), 1))]
    return relative_error(*both) > KERNEL_ROUNDING
