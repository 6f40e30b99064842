"""Adagrad with one sum to each row of a table (as in Naumov et al. 2019). A row that was not used stays as it is."""

import torch
from torch.optim.optimizer import ParamsT

EPSILON = 1e-12


class RowAdagrad(torch.optim.Optimizer):
    """A row's first step has the size of the rate, and its later ones shrink with the root of their number.

    A sparse gradient gives the same update as its dense equal, at the cost of its own rows alone.
    """

    def __init__(self, params: ParamsT) -> None:
        super().__init__(params, {"lr": 1.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for table in group["params"]:
                state = self.state[table]
                if not state:
                    state["squares"] = table.new_zeros(len(table), 1)
                squares = state["squares"]
                if table.grad.is_sparse:
                    gradient = table.grad.coalesce()
                    [rows] = gradient.indices()
                    values = gradient.values()
                    squares.index_add_(0, rows, values.square().mean(1, keepdim=True))
                    table.index_add_(0, rows, values / (squares[rows].sqrt() + EPSILON), alpha=-group["lr"])
                else:
                    squares += table.grad.square().mean(1, keepdim=True)
                    table.addcdiv_(table.grad, squares.sqrt() + EPSILON, value=-group["lr"])
