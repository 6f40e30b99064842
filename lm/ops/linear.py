"""Linear maps with quicker paths on a CPU: for one row, as in decoding, and for whole batches, as in scoring."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # exports may meet an older torch
ON_AMD = "AMD" in str(CPU.get("cpu_name"))
# On AMD's CPUs, MKL's batched product is twice as fast as its matrix-vector product.
SLICE_MATRICES = torch.backends.mkl.is_available() and ON_AMD
SLICES = 8


# MKL leaves AVX-512 unused on AMD's CPUs.
ONEDNN_IS_FASTER = torch.backends.mkldnn.is_available() and ON_AMD and bool(CPU.get("avx512_f"))
# oneDNN builds a kernel for each shape, which pays for whole batches and not for odd handfuls of rows.
ROW_MULTIPLE = 64


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
    if x.requires_grad and x.is_cpu and bias is None and not (weight.requires_grad or torch.compiler.is_compiling()):
        return _Frozen.apply(x, weight)
    if torch.is_grad_enabled() or x.numel() != inputs or not x.is_cpu or weight.dtype != torch.float32:
        return F.linear(x, weight, bias)
    if torch.compiler.is_compiling():  # a sum fuses with its neighbours, where a matmul is a library call
        y = (x.unsqueeze(-2) * weight).sum(-1)
    elif SLICE_MATRICES and outputs % SLICES == 0:
        column = x.reshape(1, inputs).expand(SLICES, -1, -1).mT  # MKL picks its quick kernel by these strides
        y = torch.bmm(weight.reshape(SLICES, -1, inputs), column).view(*x.shape[:-1], outputs)
    else:
        return F.linear(x, weight, bias)
    return y if bias is None else y + bias


class _Frozen(torch.autograd.Function):
    """A map whose weight does not train. Autocast would keep a bf16 copy of each such weight for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return quick_linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return quick_linear(gradient, ctx.weight.to(gradient.dtype).T), None


def quick_linear(x: Tensor, weight: Tensor) -> Tensor:
    with quick_linear_maps(x.device):
        return F.linear(x, weight)


def quick_linear_maps(device: torch.device) -> AbstractContextManager[object]:
    """Inside, large fp32 maps go through oneDNN where it beats MKL. The results differ by rounding alone."""
    return _ThroughOneDnn() if ONEDNN_IS_FASTER and device.type == "cpu" else nullcontext()


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and not kwargs and _fits_onednn(*args):
            x, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def _fits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    return (
        all(t.dtype == torch.float32 and t.layout == torch.strided and t.numel() for t in tensors)
        and all(t.is_contiguous() or (t is weight and t.T.is_contiguous()) for t in tensors)
        and x.shape[-1:] == weight.shape[1:]
        and x.shape[:-1].numel() % ROW_MULTIPLE == 0
        and (bias is None or bias.shape == weight.shape[:1])
    )
