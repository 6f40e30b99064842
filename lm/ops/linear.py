"""A linear map that is also quick for one row, which is all that decoding asks of it."""

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()  # exports may meet an older torch
# On AMD's CPUs, MKL's batched product is twice as fast as its matrix-vector product.
SLICE_MATRICES = torch.backends.mkl.is_available() and "AMD" in str(_CPU.get("cpu_name"))
SLICES = 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs, inputs = weight.shape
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
