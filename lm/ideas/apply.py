"""Applying ideas to a built model, and making the parts that they put in fit. An export carries this file along."""

import functools
import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model.config import ModelConfig
from lm.model.context import AnyCall, Context, ambient
from lm.model.hooks import ParameterGroup, Reader
from lm.model.init import stream_seed
from lm.model.layers import Attention, Block, FeedForward, Function, Head
from lm.model.mixer import Mixer
from lm.model.transformer import Transformer

BLOCK_PARTS = "attention_norm", "attention", "feed_forward_norm", "feed_forward"
# For each ending of a part's name, the classes that lm itself puts there.
WRAPPED: dict[str, tuple[type, ...]] = {
    "]": (Block,),
    ".attention": (Attention,),
    ".feed_forward": (FeedForward,),
    ".embedding": (nn.Embedding,),
    ".head": (Head,),
    "norm": (nn.RMSNorm, nn.LayerNorm),
}


def apply_ideas(model: Transformer, ideas: Mapping[str, Callable[[Transformer], object]], seed: int) -> Transformer:
    """Apply the ideas in the order of their names. Each draws from a random stream of its own."""
    if not ideas:
        return model
    others = model.others
    model.others = nn.ModuleList()  # an idea meets one network at a time
    _apply_to_one(model, ideas, seed)
    for index, other in enumerate(others):
        _apply_to_one(other, ideas, stream_seed(seed, "member", index))
        other.hooks.mixer = Mixer()  # The first member's mixer serves the whole ensemble.
        for name, paths in other.additions.ideas.items():
            model.additions.ideas[name] += [f"others.{index}.{path}" for path in paths]
    model.others = others
    model.additions.empty_buffers = {name for name, buffer in model.named_buffers() if not buffer.numel()}
    return model


def _apply_to_one(model: Transformer, ideas: Mapping[str, Callable[[Transformer], object]], seed: int) -> None:
    config = model.config
    group_of = default_parameter_groups(model)
    makers: dict[Tensor, str | None] = dict.fromkeys(model.parameters())
    accept_any_call(model)
    for name in sorted(ideas):
        model.config = replace(config)
        model.additions.ideas[name] = []
        with own_stream(stream_seed(seed, "idea", name)), seeing_through_wrappers(model):
            returned = ideas[name](model.for_ideas())
        if misuse := _misuse(model, returned, config):
            raise UserError(f"The idea {name} {misuse}")
        _tie_head(name, model)
        accept_any_call(model)
        makers = dict.fromkeys(model.parameters(), name) | makers
        group_of = default_parameter_groups(model) | group_of
        _take_requests(name, model, group_of)
    for path, parameter in model.named_parameters():
        model.additions.parameter_groups[path] = group_of[parameter]
        if maker := makers[parameter]:
            model.additions.ideas[maker].append(path)
    for module in model.modules():
        module._non_persistent_buffers_set.clear()  # Every buffer is saved, so it survives a resume or an export.


def parameter_groups(model: Transformer) -> dict[Tensor, ParameterGroup]:
    """Return each parameter's group, with what the ideas have asked for."""
    groups = default_parameter_groups(model)
    for member in model.members:
        asked = member.additions.parameter_groups
        groups |= {weight: asked[name] for name, weight in member.named_parameters() if name in asked}
    return groups


def default_parameter_groups(model: Transformer) -> dict[Tensor, ParameterGroup]:
    """Give Muon the matrices of linear layers, except those between tokens and vectors, and AdamW the rest."""
    in_blocks = {module for member in model.members for module in member.blocks.modules()}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    # Orthogonalised as one matrix, v's far larger gradient would take nearly all of the update from q and k.
    attentions = [module for module in model.modules() if isinstance(module, Attention)]
    fused = {part: attention.widths for attention in attentions for part in attention.qkv.modules()}
    matrices: dict[Tensor, tuple[int, ...]] = {}
    for module in model.modules():
        if isinstance(module, nn.Linear) and module.weight not in tables:
            is_head = module.out_features == model.vocab_size and module not in in_blocks
            stacked = module in fused and module.out_features == sum(fused[module])
            if not is_head:
                matrices[module.weight] = fused[module] if stacked else (module.out_features,)
    return {parameter: ParameterGroup(matrices.get(parameter, ())) for parameter in model.parameters()}


@contextmanager
def own_stream(seed: int) -> Iterator[None]:
    with ExitStack() as restore, torch.random.fork_rng(devices=[]):
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        yield


def let_read(readers: list[Reader], tokens: Tensor, weights: Tensor, seed: int) -> None:
    with own_stream(seed), torch.no_grad():
        for read in readers:
            read(tokens.clone(), weights.clone())


def _misuse(model: Transformer, returned: object, config: ModelConfig) -> str | None:
    """Say what is wrong with an idea that has returned `returned`, if it did not simply edit the model in place."""
    if isinstance(returned, nn.Module) and returned is not model:
        return "returns a module, which would not be used. Put it into the model instead."
    if vars(model.config) != vars(config):
        return "changes model.config, but the model is already built. Set that model.* key instead."
    if not isinstance(model.blocks, nn.ModuleList | nn.Sequential):
        return "leaves model.blocks as something other than a list. Make it an nn.ModuleList."
    if not isinstance(model.head, nn.Module):
        return "leaves model.head without a module. Give it one from hidden states to logits."
    return None


def _tie_head(name: str, model: Transformer) -> None:
    """Make a tied head follow the embedding to its new table."""
    present = set(model.modules())
    shape = model.vocab_size, model.config.d_model
    for head in present:
        if isinstance(head, Head) and not present.issuperset(head.tied_to):
            weights = {part: getattr(part, "weight", None) for part in model.embedding.modules()}
            head.tied_to = tuple(part for part, weight in weights.items() if getattr(weight, "shape", None) == shape)
            if len(head.tied_to) != 1:
                raise UserError(
                    f"The idea {name} removes the embedding table that the head shares. Give the model a head of its "
                    "own: model.head = nn.Linear(model.config.d_model, model.vocab_size, bias=False)."
                )


def _take_requests(name: str, model: Transformer, group_of: dict[Tensor, ParameterGroup]) -> None:
    present = set(model.parameters())
    for parameters, changes in model.requests:
        if not parameters or not present.issuperset(parameters):
            raise UserError(
                f"The idea {name} calls model.optimize on something that holds no parameter of the model. Put it into "
                "the model; a tied head's weight belongs to model.embedding."
            )
        group_of |= {parameter: replace(group_of[parameter], **changes) for parameter in parameters}
    model.requests.clear()


def named_parts(model: Transformer) -> dict[str, nn.Module]:
    """Return the parts that are called with a tensor and the context."""
    parts = {"model.embedding": model.embedding, "model.norm": model.norm}
    parts |= {f"model.blocks[{layer}]": block for layer, block in enumerate(model.blocks)}
    parts |= {f"model.edit_logits({index})": edit for index, edit in enumerate(model.hooks.logits)}
    for path, module in model.named_modules():
        if isinstance(module, Block):
            parts |= {f"{path}.{name}": getattr(module, name) for name in BLOCK_PARTS}
        if isinstance(module, Attention) and module.edits:
            for what, changes in module.edits.items():
                parts |= {f"{path}.edits.{what}.{index}": change for index, change in enumerate(changes.children())}
    return parts


def accept_any_call(model: Transformer) -> None:
    """Let each part be called as `part(x)` and as `part(x, context)`, whichever its own `forward` takes."""
    in_sequences = [part for module in model.modules() if isinstance(module, nn.Sequential) for part in module]
    for part in *named_parts(model).values(), *(part for part in in_sequences if _takes_context(part.forward, skip=0)):
        if isinstance(part, Function) and not _takes_context(part.function, skip=0):
            part.function = functools.partial(_without_context, part.function)
        if not isinstance(part, AnyCall):
            kind: Any = type(part)
            part.__class__ = _with_any_call(kind)  # unlike a wrapper, it keeps the weights' names


@functools.cache
def _with_any_call(kind: Any) -> type:
    takes_context = _takes_context(kind.forward, skip=1)

    def forward(self: nn.Module, x: Tensor, context: Context | None = None) -> Tensor:
        if context is None:
            context = getattr(ambient, "context", None)
        else:
            ambient.context = context
        return kind.forward(self, x, context) if takes_context else kind.forward(self, x)

    return type(kind.__name__, (kind, AnyCall), {"forward": forward, "__module__": kind.__module__})


def _takes_context(function: Callable[..., Any], skip: int) -> bool:
    try:
        parameters = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:  # torch's own functions have no signature
        return False
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters[:2]):
        return True
    second = [parameter for parameter in parameters[1:2] if parameter.kind is not parameter.VAR_KEYWORD]
    return any(parameter.default is parameter.empty or parameter.name in ("context", "ctx") for parameter in second)


def _without_context(function: Callable[..., Tensor], x: Tensor, context: Context) -> Tensor:
    return function(x)


@contextmanager
def seeing_through_wrappers(model: Transformer) -> Iterator[None]:
    """Make earlier ideas' wrappers pass attributes on to the part inside, so that `block.attention.out` works."""
    for name, part in (named_parts(model) | {"model.head": model.head}).items():
        kinds = next((kinds for ending, kinds in WRAPPED.items() if name.endswith(ending)), ())
        path = next((path for path, inner in part.named_modules() if isinstance(inner, kinds)), None)
        if path and not isinstance(part, _SeeThrough):
            own = {"inner_path": path, "plain_class": type(part), "__module__": type(part).__module__}
            part.__class__ = type(type(part).__name__, (_SeeThrough, type(part)), own)
    try:
        yield
    finally:
        for module in model.modules():  # also the copies that the idea has made
            if isinstance(module, _SeeThrough):
                module.__class__ = module.plain_class


class _SeeThrough(nn.Module):
    inner_path: str
    plain_class: Any

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == self.inner_path.partition(".")[0]:
                raise
            return getattr(self.get_submodule(self.inner_path), name)

    def __setattr__(self, name: str, value: Any) -> None:
        inner = self.get_submodule(self.inner_path)
        own = any(name in names for names in (vars(self), self._modules, self._parameters, self._buffers))
        if hasattr(inner, name) and not own and name != "__class__":
            setattr(inner, name, value)
        else:
            super().__setattr__(name, value)
