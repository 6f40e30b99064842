"""Checking ideas before they train. No peer reads them, and a wrong one wastes a day or fakes a discovery."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.ideas import faults
from lm.ideas.blame import blaming
from lm.ideas.chosen import Ideas
from lm.ideas.cost import forward_flops
from lm.ideas.parts import named_parts
from lm.ideas.patches import require_unpatched
from lm.ideas.probe import Probe
from lm.model.config import ModelConfig
from lm.model.init import fresh_model, weightless_model
from lm.model.size import forward_flops_per_token, parameter_count
from lm.model.transformer import Transformer

ROW_FLOPS = 2e9  # a large model is probed on less than its context, so that the checks take seconds
SHORTEST_PROBE = 32
FINDERS = faults.unusable_output, faults.leak, faults.dead_parameter
FIT = "Check that each part that it replaces takes (x, context) or x alone, and returns one tensor of the same shape."


@dataclass(frozen=True)
class Findings:
    """What planning and training need to know of a model."""

    parameters: int
    forward_flops: int  # per token
    cacheable: bool = True
    draws: bool = False  # an idea draws random numbers in training
    keeps_state: bool = False  # an idea changes its buffers in training
    warnings: list[str] = field(default_factory=list)


def examine(config: ModelConfig, vocab_size: int, eod_id: int, ideas: Ideas) -> Findings:
    """Refuses a faulty idea by name. A model without ideas is only counted."""
    if ideas:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            return check(config, vocab_size, eod_id, ideas)
    model = weightless_model(config, vocab_size)
    return Findings(parameter_count(model), forward_flops_per_token(model))


def check(config: ModelConfig, vocab_size: int, eod_id: int, ideas: Ideas) -> Findings:
    length, names = _probe_length(config, vocab_size), sorted(ideas.chosen)

    def probe_with(*chosen: str) -> Probe:
        model = ideas.only(chosen).applied_to(fresh_model(config, vocab_size, eod_id, seed=ideas.seed))
        require_unpatched()
        return Probe(model, length)

    def culprit(is_faulty: Callable[[Probe], object]) -> Ideas:
        """The first idea after which the fault is there."""
        early = (name for end, name in enumerate(names[:-1], 1) if is_faulty(probe_with(*names[:end])))
        return ideas.only([next(early, names[-1])] if names else [])

    probe = probe_with(*names)
    with blaming(ideas.title, FIT):
        for finder in FINDERS:
            with _naming_misfits(probe.model, ideas):
                if fault := finder(probe):
                    raise UserError(f"{culprit(finder).title} {fault}")
        for name in names:
            others = functools.partial(probe_with, *(other for other in names if other != name))
            if _changes_nothing(probe, others):
                raise UserError(
                    f"The idea {name} changes nothing: the weights, outputs and gradients are the same without it. Put "
                    f"what it makes into the model, as in block.attention = Mine(block.attention). For a baseline, use "
                    f"ideas.{name}=false." + " Or a later idea may replace what it has made." * (name != names[-1])
                )
        warnings, cacheable = [], faults.suits_the_cache(probe)
        if not cacheable:
            warnings.append(
                f"{culprit(lambda early: not faults.suits_the_cache(early)).title} gives other outputs with the cache "
                "than without, so this model generates without the cache, which is slower. The score is not affected. "
                "context.earlier(x, steps) and context.positions are right under the cache."
            )
        if config.doc_mask and faults.crosses_documents(probe):
            warnings.append(
                f"{culprit(faults.crosses_documents).title} looks into earlier documents, in spite of model.doc_mask. "
                "context.earlier(x, steps) stops at the start of a document."
            )
        if probe.run(probe.ids(0), training=False).drew:
            warnings.append(f"{ideas.title} draws random numbers in validation too. Draw them only `if self.training`.")
        step = probe.run(probe.ids(0), training=True)
        return Findings(
            parameter_count(probe.model), forward_flops(probe), cacheable, step.drew, step.kept_state, warnings
        )


def _changes_nothing(probe: Probe, without: Callable[[], Probe]) -> bool:
    try:
        return faults.are_alike(probe, without())
    except Exception:  # the other ideas need this one
        return False


def flops_by_idea(config: ModelConfig, vocab_size: int, ideas: Ideas) -> dict[str, int]:
    """The forward FLOPs per token that each adds to those before it."""
    names, counts = sorted(ideas.chosen), [forward_flops_per_token(weightless_model(config, vocab_size))]
    for end in range(1, len(names) + 1):
        counts.append(
            forward_flops(
                _probe_of(ideas.only(names[:end]).applied_to(fresh_model(config, vocab_size, seed=ideas.seed)))
            )
        )
    return {name: after - before for name, (before, after) in zip(names, itertools.pairwise(counts), strict=True)}


def require_no_leak(model: Transformer, ideas: Ideas) -> None:
    """After training, which can open a gate that no check beforehand could find."""
    if ideas and (fault := faults.leak_now(_probe_of(model))):
        raise UserError(f"After training, this run gets no score. {ideas.title} {fault}")


def suits_the_cache(model: Transformer) -> bool:
    return faults.suits_the_cache(_probe_of(model))


def _probe_of(model: Transformer) -> Probe:
    return Probe(model, _probe_length(model.config, model.vocab_size))


def _probe_length(config: ModelConfig, vocab_size: int) -> int:
    affordable = int(ROW_FLOPS / forward_flops_per_token(weightless_model(config, vocab_size)))
    return min(config.context, max(SHORTEST_PROBE, affordable))


@contextmanager
def _naming_misfits(model: Transformer, ideas: Ideas) -> Iterator[None]:
    """A part that returns the wrong thing fails later, somewhere else. Say which it was."""
    misfits: list[str] = []

    def watch(name: str, part: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        expected = (*inputs[0].shape, *[model.config.d_model] * (name == "model.embedding")) if inputs else None
        found = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if expected and found != expected:
            misfits.append(f"{name}, a {type(part).__name__}, returns {found}. Return one tensor of shape {expected}.")

    hooks = [part.register_forward_hook(functools.partial(watch, name)) for name, part in named_parts(model).items()]
    try:
        yield
    except Exception as error:
        if misfits and not isinstance(error, UserError):
            raise UserError(f"{ideas.title} does not fit: {misfits[0]}") from None
        raise
    finally:
        for hook in hooks:
            hook.remove()
