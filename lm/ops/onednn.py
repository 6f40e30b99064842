"""Large fp32 linear maps through oneDNN, where it beats torch's usual MKL."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_CPU = torch.cpu.get_capabilities()
# MKL leaves AVX-512 unused on AMD's CPUs.
IS_FASTER = torch.backends.mkldnn.is_available() and "AMD" in str(_CPU.get("cpu_name")) and bool(_CPU.get("avx512_f"))
# oneDNN builds a kernel for each shape, which pays for whole batches and not for odd handfuls of rows.
ROW_MULTIPLE = 64


def quick_linear_maps(device: torch.device) -> AbstractContextManager[object]:
    """Inside, the results differ by rounding alone."""
    return _ThroughOneDnn() if IS_FASTER and device.type == "cpu" else nullcontext()


class _ThroughOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear and not kwargs and _suits(*args):
            x, weight, bias = (*args, None)[:3]
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
        return func(*args, **kwargs or {})


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    tensors = [tensor for tensor in (x, weight, bias) if tensor is not None]
    return (
        all(t.dtype == torch.float32 and t.layout == torch.strided and t.is_contiguous() and t.numel() for t in tensors)
        and x.shape[-1:] == weight.shape[1:]
        and x.shape[:-1].numel() % ROW_MULTIPLE == 0
        and (bias is None or bias.shape == weight.shape[:1])
    )
