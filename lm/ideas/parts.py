"""The parts that an idea may replace, and how a replacement is made to fit: however it is called, and under others."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn

from lm.model.attention import Attention, Function
from lm.model.blocks import Block, FeedForward
from lm.model.context import Context, ambient
from lm.model.layers import Head
from lm.model.transformer import Transformer

BLOCK_PARTS = "attention_norm", "attention", "feed_forward_norm", "feed_forward"
# By the end of a part's name: what lm had put there.
WRAPPED: dict[str, tuple[type, ...]] = {
    "]": (Block,),
    ".attention": (Attention,),
    ".feed_forward": (FeedForward,),
    ".embedding": (nn.Embedding,),
    ".head": (Head,),
    "norm": (nn.RMSNorm, nn.LayerNorm),
}


def named_parts(model: Transformer) -> dict[str, nn.Module]:
    """Those that are called with a tensor and the context."""
    parts = {"model.embedding": model.embedding, "model.norm": model.norm}
    parts |= {f"model.blocks[{layer}]": block for layer, block in enumerate(model.blocks)}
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
        if not isinstance(part, _AnyCall):
            part.__class__ = _with_any_call(
                cast(Any, type(part))
            )  # a subclass, and no wrapper, keeps its weights' names


class _AnyCall:
    pass


@functools.cache
def _with_any_call(kind: Any) -> type:
    takes_context = _takes_context(kind.forward, skip=1)

    def forward(self: nn.Module, x: Tensor, context: Context | None = None) -> Tensor:
        if context is None:
            context = getattr(ambient, "context", None)
        else:
            ambient.context = context
        return kind.forward(self, x, context) if takes_context else kind.forward(self, x)

    return type(kind.__name__, (kind, _AnyCall), {"forward": forward, "__module__": kind.__module__})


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
    """Inside, a wrapper that an earlier idea made answers for the part in it: `block.attention.out` is still there."""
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
        (inner.__setattr__ if hasattr(inner, name) and not own and name != "__class__" else super().__setattr__)(
            name, value
        )
