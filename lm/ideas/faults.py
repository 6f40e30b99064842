"""What can be wrong with a model that ideas have changed. Each check describes its fault, or returns None."""

import itertools
import operator
import re
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from lm.ideas.apply import parameter_groups
from lm.ideas.probe import (
    Pass,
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

# These are shares of the largest logit. Rounding in token routing or an FFT moves earlier logits by about 1e-6.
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
                    when = " in training" if training else ""
                    return (
                        f"lets a position see later tokens{when}, so its score would be too good to be true. "
                        "Look for a mean, norm, roll or convolution over time or over the batch, and use "
                        "context.earlier(x, steps) to look back."
                    )
    return None


def mixes_rows(probe: Probe) -> str | None:
    """Find a later row of the batch that sees an earlier one. `leak` finds the opposite."""
    ids = probe.ids(0)
    changed = torch.stack((probe.ids(2)[0], ids[1]))
    with probe.perturbed(0):
        if relative_error(probe.run(ids).logits[1], probe.run(changed).logits[1]) > LEAK:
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
    probe.run(ids[:1, : max(1, probe.length // 3)])  # validation and generation have any length
    for training in False, True:
        first = probe.run(ids, training)
        if first.logits.shape != (*ids.shape, model.vocab_size):
            return f"gives logits of shape {tuple(first.logits.shape)}. Give model.head one output for each token."
        if not all(value.isfinite().all() for value in (first.logits, *first.losses)):
            return (
                "gives numbers that are not finite before any training. "
                "Look for a division by zero, a log of zero, or a negative vote in mix_in."
            )
        if training and not all(term.requires_grad for term in first.losses):
            return "adds a loss that no parameter can change. Compute it from the model, without .detach() or .item()."
    with probe.perturbed(0):
        for training in False, True:
            if relative_error(probe.run(ids, training).logits, probe.run(ids, training).logits) > LEAK:
                return (
                    "gives other results when it is run twice, so a run could not be repeated or resumed. Draw random "
                    "numbers with torch, and keep what changes in a buffer (register_buffer)."
                )
        with torch.no_grad():
            _, rows, head = model.eval().predict(ids)
            if relative_error(head(rows)[0, :1], head(rows[0, :1])) > KERNEL_ROUNDING:
                return "lets model.head see later tokens. The head must treat each position alone."
    return None


def too_few_positions(probe: Probe) -> str | None:
    max_length = probe.model.config.max_length
    try:
        probe.run(probe.ids(0), positions=torch.arange(max_length - probe.length, max_length)[None])
    except IndexError:
        return "fails on positions beyond model.context, which model.memory needs. Set model.memory=null."
    return None


def unusable_votes(probe: Probe) -> str | None:
    with probe.model.hooks.mixer.recording() as recorded:
        probe.run(probe.ids(1))
    if not all(expert.votes.any() for distributions in recorded for expert in distributions.experts):
        return "casts no vote, even on repeated text, so it changes nothing. Check what it returns to mix_in."
    return None


def unusable_hook(probe: Probe) -> str | None:
    model = probe.model
    rounds = ROUNDS_WITH_CHANCE if model.hooks.batch else 1
    if any(_hooks_outcome(probe, seed) != _hooks_outcome(probe, seed) for seed in range(rounds)):
        return "edits the same batch differently each time. Keep what changes in a buffer, or use context.progress."
    batches = [probe.batch(seed) for seed in range(0, rounds, 2)]
    if not any(batch.weights.any() for batch in batches):
        return "gives every token a weight of 0, so nothing would be learnt. Keep some of batch.weights."
    given_away = sum(((batch.inputs == batch.targets) * batch.weights).sum() for batch in batches)
    if given_away > 0.9 * sum(batch.weights.sum() for batch in batches):
        return "gives each position its own target as input, so the model would only learn to copy. Check edit_batch."
    if model.hooks.loss and not probe.draws:
        ids = probe.ids(0)
        logits = probe.run(ids).logits
        with probe.seeded(0):
            context = Context.of(ids, progress_at(0))
            both, first = (model.hooks.edited_losses(chunk_of(logits[:n], ids[:n]), context) for n in (2, 1))
        if relative_error(both[: len(first)], first) > KERNEL_ROUNDING:
            return "lets a token's loss depend on the others in its chunk. In edit_loss, treat each token alone."
    return None


def remembers_validation(probe: Probe) -> str | None:
    probe.run(probe.ids(2))  # another text than the one below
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
    batch = probe.batch(0)  # It comes before the pass below, which an idea might remember too.
    return [probe.run(ids).logits, trained.logits, trained.loss, *vars(batch).values()]


def behaves_otherwise(before: list[Tensor], probe: Probe) -> bool:
    return any(relative_error(one, other) > LEAK for one, other in zip(before, behaviour(probe), strict=True))


def stray_parameter(probe: Probe) -> str | None:
    """Find a tensor that gets a gradient and is not the model's. One that each pass makes anew is no fault."""
    first, second = (_leaves(probe.run(probe.ids(0), training=True).loss) for _ in range(2))
    lasting = {leaf for leaf in first if leaf in second or isinstance(leaf, nn.Parameter)}
    if strays := list(lasting - set(probe.model.parameters())):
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
            probe.run(probe.ids(0))
        with StandIn():  # a run ends on the CPU
            probe.run(probe.ids(0))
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
    _gradients(probe, probe.run(probe.batch(seed).inputs, training=True, seed=seed))


def dead_parameter(probe: Probe) -> str | None:
    """Find a parameter that never gets a gradient. As in training, one that has had a gradient then moves."""
    weights = _trainable(probe)
    if not weights:
        return "leaves the model with nothing to train. Keep requires_grad on for some parameter."
    alive: set[str] = set()
    routed = False
    for seed in range(ROUNDS_WITH_CHANCE if probe.varies else GRADIENT_ROUNDS):
        with probe.perturbed(seed // 2, (-1) ** seed, only=alive):
            gradients = _gradients(probe, probe.run(probe.ids(seed), True, seed))
        if any(gradient.is_sparse for gradient in gradients.values()):
            return "has a sparse gradient, which the optimizers do not take. Leave out sparse=True, and use by_rows."
        reached = {name for name, gradient in gradients.items() if gradient.ne(0).any()}
        routed |= bool(alive - reached)
        alive |= reached
        if alive == weights.keys():
            return None
    # A router may never have picked one of many experts on so few tokens.
    dead = [name for name in weights if name not in alive]
    if routed:
        excused = set(map(_without_indices, alive))
        dead = [name for name in dead if _without_indices(name) not in excused]
    if not dead:
        return None
    first = next((name for name in dead if name in probe.added_by_ideas), dead[0])
    more = f" and {len(dead) - 1} more" if len(dead) > 1 else ""
    return (
        f"leaves a parameter that can never get a gradient: {first}{more}. It is unused, detached, or multiplied by "
        "something that stays zero. Use it, remove it, or freeze it with requires_grad_(False)."
    )


def _without_indices(name: str) -> str:
    """Remove the indices from a parameter's name, except that of its layer."""
    return re.sub(r"(?<!blocks)\.\d+\b", "", name)


def _trainable(probe: Probe) -> dict[str, Tensor]:
    return {name: weight for name, weight in probe.model.named_parameters() if weight.requires_grad}


def _gradients(probe: Probe, done: Pass) -> dict[str, Tensor]:
    """Return each parameter's gradient, or nothing after a pass that keeps no graph."""
    weights = _trainable(probe)
    if not done.loss.requires_grad:
        return {}
    return dict(zip(weights, torch.autograd.grad(done.loss, [*weights.values()], materialize_grads=True), strict=True))


def _leaves(loss: Tensor) -> set[Tensor]:
    """Return the tensors at which the loss's graph starts."""
    waiting = [loss.grad_fn]
    seen = set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}


def are_alike(one: Probe, other: Probe) -> bool:
    """Whether the two would train to the same result, bit for bit."""
    with ExitStack() as restore:
        # Edited scores take another kernel, whose rounding would pass for an effect. So all take that one.
        for part in *one.model.modules(), *other.model.modules():
            if isinstance(part, Attention):
                restore.callback(setattr, part, "edits", part.edits)
                part.edits = nn.ModuleDict({"scores": nn.ModuleList(), **(part.edits or {})})
        return all(map(operator.eq, _checksums(one), _checksums(other)))


def _checksums(probe: Probe) -> Iterator[object]:
    """Yield checksums of the weights and their groups, and then of one pass after another."""
    groups = parameter_groups(probe.model)
    yield sorted(repr((_checksum(weight), weight.requires_grad, group)) for weight, group in groups.items())
    sizes = itertools.product((0, 1, 100), (False, True), [0])  # A limit may only act on large values.
    points_of_the_run = [(1, True, seed) for seed in range(1, ROUNDS_WITH_CHANCE)]
    for size, training, seed in *sizes, *points_of_the_run:
        yield _hooks_outcome(probe, seed)
        with probe.perturbed(0, size, by_shape=True):
            done = probe.run(probe.ids(1), training, seed)
            gradients = _gradients(probe, done).values()
        yield _checksum(done.logits), done.kept_state, sorted(map(_checksum, gradients))


def _hooks_outcome(probe: Probe, seed: int) -> list[float]:
    """Describe a batch that it would train on, and how its weights would be averaged."""
    shares = [probe.model.hooks.share(step, step / AVERAGED_STEPS) for step in range(2, AVERAGED_STEPS + 1)]
    return [*map(_checksum, vars(probe.batch(seed)).values()), *shares]


def _checksum(values: Tensor) -> int:
    return hash((values.detach().float().nan_to_num() + 0).numpy().tobytes())  # adding 0 makes -0.0 into 0.0


def suits_the_cache(probe: Probe) -> bool:
    """Whether token by token, and beside padding, it gives what it gives for the whole text at once."""
    ids = probe.ids(1)
    length = probe.length
    with probe.perturbed(0):
        whole = probe.run(ids).logits
        cache = Cache(length)
        cuts = sorted({cut for cut in (2, 3, 4, length - 2, length - 1) if 0 < cut < length})
        padding = length // 3
        places = torch.arange(length, device=ids.device)[None] - padding
        try:
            pieces = [probe.run(part, cursor=Cursor(cache, part)).logits for part in ids.tensor_split(cuts, 1)]
            padded = probe.run(ids.roll(padding, 1), mask=places >= 0, positions=places.clamp(min=0)).logits
        except Exception:  # it was written for whole texts, and is right for those
            return False
    gaps = (
        relative_error(whole, torch.cat(pieces, 1)),
        relative_error(whole[:, : length - padding], padded[:, padding:]),
    )
    return max(gaps) <= KERNEL_ROUNDING


def crosses_documents(probe: Probe) -> bool:
    ids = probe.ids(0)
    cut = probe.length // 2
    ids[:, cut] = probe.model.eod_id
    changed = torch.cat((probe.ids(2)[:, :cut], ids[:, cut:]), 1)
    with probe.perturbed(0):
        return relative_error(probe.run(ids).logits[:, cut:], probe.run(changed).logits[:, cut:]) > KERNEL_ROUNDING
