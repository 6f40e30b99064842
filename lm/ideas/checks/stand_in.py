"""A stand-in for a GPU, on any machine."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
aten = torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
FROM_NUMBERS = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor


class WrongDeviceError(RuntimeError):
    """A GPU would refuse this call."""


class StandIn(TorchDispatchMode):
    """A stand-in for a GPU. Inside, the meta device computes, and keeps to CUDA's rules for mixing with the CPU.

    That device has shapes and no values. So each storage is given a twin on the CPU, where the work is done. Code that
    asks for values, as routing tokens does, then runs as it would on a GPU.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.is_meta]
        if not given and kwargs.get("device") != DEVICE:
            return func(*args, **kwargs)
        with self:  # in inference mode, a call arrives before torch has broken it up
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if given and func is not aten.copy_.default:
            _require_one_device(func, args, kwargs)
        if kwargs.get("generator") is not None:
            raise WrongDeviceError(f"{func.overloadpacket.__name__} gets a generator that is on the CPU")
        return self.compute(func, args, kwargs)

    def compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals: dict[int, Tensor] = {}  # a call that works in place returns its argument

        def twin_of(tensor: Tensor) -> Tensor:
            twin = _values(tensor) if tensor.is_meta else tensor
            originals[id(twin)] = tensor
            return twin

        target = kwargs.get("device")
        args, kwargs = tree_map_only(Tensor, twin_of, (args, kwargs | {"device": CPU} if target else kwargs))
        result = func(*args, **kwargs)
        if target == CPU:
            return result
        return tree_map_only(Tensor, lambda made: originals[id(made)] if id(made) in originals else _held(made), result)


def _require_one_device(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """The CPU may lend a single number that is only read, and indices."""
    if func.overloadpacket in INDEXING and args[0].is_meta:
        args = args[0], *args[2:]
    for place, argument in enumerate((*args, *kwargs.values())):
        is_written = place == 0 and func._schema.is_mutable
        for tensor in tree_leaves(argument):
            if isinstance(tensor, Tensor) and tensor.is_cpu and (tensor.dim() or is_written or tensor is not argument):
                name = func.overloadpacket.__name__
                raise WrongDeviceError(f"{name} gets a tensor of shape {tuple(tensor.shape)} that is on the CPU")


def _over(storage: Any, like: Tensor) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    return tensor.conj() if like.is_conj() else tensor


def _values(tensor: Tensor) -> Tensor:
    storage: Any = tensor.untyped_storage()
    if not hasattr(storage, "twin"):  # torch has made it without a call, as for a list of indices
        storage.twin = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=CPU).untyped_storage()
    return _over(storage.twin, tensor)


def _held(values: Tensor) -> Tensor:
    storage: Any = torch.UntypedStorage(values.untyped_storage().nbytes(), device=DEVICE)
    storage.twin = values.untyped_storage()
    return _over(storage, values)


class _OutsideTheDispatcher(TorchFunctionMode):
    """The calls that `StandIn` never sees."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.__array__) and args[0].is_meta and not kwargs.get("force"):
            raise WrongDeviceError("numpy gets a tensor that is not on the CPU")
        result = func(*args, **kwargs)
        if func in FROM_NUMBERS and result.is_meta and not isinstance(args[-1], Tensor):  # torch drops the numbers
            with torch.no_grad():
                result.copy_(torch.tensor(args[-1], dtype=result.dtype, device=CPU))
        return result


@contextmanager
def on_stand_in(model: nn.Module, stand_in: StandIn | None = None) -> Iterator[None]:
    """Inside, the model is on the stand-in. As on a GPU, its parameters stay the objects that they were."""
    future = torch.__future__
    with stand_in or StandIn(), _OutsideTheDispatcher(), ExitStack() as restore:
        restore.callback(future.set_swap_module_params_on_conversion, future.get_swap_module_params_on_conversion())
        future.set_swap_module_params_on_conversion(True)
        model.to(DEVICE)
        yield
        model.to(CPU)  # not after an error, whose traceback holds on to the weights
