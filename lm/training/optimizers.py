"""The optimizers, their learning-rate schedule, the average of the weights, and the checks of a user's optimizer."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from lm.errors import UserError
from lm.ideas.apply import parameter_groups
from lm.ideas.chosen import Choice
from lm.model.hooks import ParameterGroup
from lm.model.transformer import Transformer
from lm.plugins.loading import blaming
from lm.schema import OptimConfig
from lm.storage.checkpoint import require_storable
from lm.training.hardware import Hardware
from lm.training.job import Job

NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of a batch of wide matrices towards 1."""
    a, b, c = NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.dtype == torch.float32 and not x.is_cuda and x.size(2) >= 2 * x.size(1):
        return _through_gram_matrix(x)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _through_gram_matrix(x: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration on the small Gram matrix x @ x.T, touching the long side only twice.

    It needs true fp32. In bf16, or in the TF32 that CUDA multiplies in, rounding can be as large as the update.
    """
    a, b, c = NEWTON_SCHULZ
    gram = x @ x.mT
    factors = []
    for remaining in reversed(range(ITERATIONS)):
        factors.append(torch.baddbmm(gram, gram, gram, beta=b, alpha=c))
        factors[-1].diagonal(dim1=1, dim2=2).add_(a)
        if remaining:
            gram = factors[-1] @ gram @ factors[-1]
    return functools.reduce(torch.matmul, [*reversed(factors), x])


class Muon(Optimizer):
    """Muon (Jordan et al. 2024): momentum whose update is orthogonalised before it is applied.

    This is torch.optim.Muon's update, batched over matrices of one shape and in a `dtype` that the device is quick at.
    In a group with `stacked: (8, 2, 2)`, each matrix is a stack of ones with so many rows, each orthogonalised apart.
    """

    def __init__(self, params: ParamsT, lr: float, momentum: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "stacked": ()})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():
                self._update(matrices, group)

    def _update(self, matrices: list[Tensor], group: dict[str, Any]) -> None:
        lr = group["lr"]
        momentum = group["momentum"]
        state = self.state[matrices[0]]
        gradients = torch.stack([matrix.grad for matrix in matrices])  # type: ignore[misc]
        if not state:
            state["velocities"] = torch.zeros_like(gradients)
        velocities = state["velocities"].lerp_(gradients, 1 - momentum)
        nesterov = gradients.lerp_(velocities, momentum).to(self.dtype)
        torch._foreach_mul_(matrices, 1 - lr * group["weight_decay"])
        count, height, columns = gradients.shape
        band = slice(0, 0)
        for rows, alike in itertools.groupby(group["stacked"] or [height]):
            band = slice(band.stop, band.stop + rows * len(list(alike)))
            parts = nesterov[:, band].reshape(-1, rows, columns)
            updates = orthogonalise(parts.mT).mT if rows > columns else orthogonalise(parts)
            updates = updates.to(gradients.dtype, memory_format=torch.contiguous_format).reshape(count, -1, columns)
            targets = [matrix[band] for matrix in matrices]
            torch._foreach_add_(targets, updates.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)


EPSILON = 1e-12


class RowAdagrad(Optimizer):
    """Adagrad with one sum for each row of a table (Naumov et al. 2019). A row that was not used stays as it is.

    A row's first step has the size of the learning rate, and its nth is about 1/sqrt(n) of that.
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


class WeightAverage:
    """The running average of a model's weights (Polyak averaging), which is what is scored and saved.

    It stays empty, and so does nothing, unless an idea calls `model.average_weights` or the optimizer has eval().
    """

    def __init__(self, model: Transformer) -> None:
        self.model = model
        self.aside: dict[str, Tensor] = {}  # the average; or, while that is in the model, the weights that train

    @torch.no_grad()
    def update(self, share: float) -> None:
        """Move it by that share towards the weights that are in the model."""
        for name, weight in self.model.named_parameters():
            if name in self.aside:
                self.aside[name] = self.aside[name].to(weight.device).lerp_(weight, share)
            elif weight.requires_grad:
                self.aside[name] = weight.clone()

    def swap(self) -> None:
        for name, other in self.aside.items():
            weight = self.model.get_parameter(name)
            self.aside[name] = weight.data
            weight.data = other.to(weight.device)


class Combined(Optimizer):
    """Several optimizers as the one that Lightning's automatic optimization expects."""

    def __init__(self, parts: list[Optimizer], built_in: bool, for_tables: list[Optimizer]) -> None:
        self.parts = parts
        self.every_part = [*parts, *for_tables]
        self.built_in = built_in
        super().__init__([group for part in self.every_part for group in part.param_groups], {})
        self.scheduled_rates = self.peak_rates = self.rates
        # An optimizer such as schedule-free AdamW trains at one point, and its eval() moves to the one to be scored.
        self.with_modes: list[Any] = [part for part in parts if hasattr(part, "eval") and hasattr(part, "train")]
        for part in self.with_modes:
            part.train()

    @property
    def rates(self) -> list[float]:
        return [group["lr"] for group in self.param_groups]

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"] if weight.requires_grad]

    def scale_rates(self, factor: float) -> None:
        self.scheduled_rates = [factor * peak for peak in self.peak_rates]
        for group, rate in zip(self.param_groups, self.scheduled_rates, strict=True):
            group["lr"] = rate

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """Afterwards the weights are exactly as they were, where train() alone would round them."""
        before = {weight: weight.detach().clone() for weight in self.weights if self.with_modes}
        for part in self.with_modes:
            part.eval()
        try:
            yield
        finally:
            for part in self.with_modes:
                part.train()
            for weight, values in before.items():
                weight.data.copy_(values)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part in self.every_part:
            part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Of lm's own optimizers it has no settings, which may change with the device."""
        states = [part.state_dict() for part in self.every_part]
        return {"parts": [state["state"] if self.built_in else state for state in states]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.every_part, state_dict["parts"], strict=True):
            part.load_state_dict({**part.state_dict(), "state": state} if self.built_in else state)
        self.param_groups = [group for part in self.every_part for group in part.param_groups]  # they are new
        self.scale_rates(1)


def _adamw(parameters: list[Tensor], lr: float, config: OptimConfig) -> Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(config.betas[0], config.betas[1]), fused=True)


def build_optimizer(model: Transformer, config: OptimConfig, hardware: Hardware, own: Choice | None = None) -> Combined:
    group_of = {weight: how for weight, how in parameter_groups(model).items() if weight.requires_grad}
    rest = {weight: how for weight, how in group_of.items() if not how.by_rows}
    if own:
        parts = _own_parts(own, model, config)
    elif config.name == "muon":
        stacks: dict[tuple[int, ...], list[Tensor]] = {(): []}  # checkpoints number the weights in this order
        others: list[Tensor] = []
        for weight, how in rest.items():
            stacked = how.matrices if len(how.matrices) > 1 else ()
            (stacks.setdefault(stacked, []) if how.matrices else others).append(weight)
        groups = [{"params": weights, "stacked": stacked} for stacked, weights in stacks.items()]
        dtype = torch.bfloat16 if hardware.native_bf16 and hardware.precision != "fp32" else torch.float32
        muon = Muon(groups, config.lr, config.momentum, config.weight_decay, dtype)
        parts = [muon, _adamw(others, config.lr * config.adamw_lr_ratio, config)]
    else:
        parts = [_adamw(list(rest), config.lr, config)]
    for part in parts:
        _give_own_groups(part, group_of, config.name)
    tables = [{"params": [weight], "lr": how.lr} for weight, how in group_of.items() if how.by_rows]
    return Combined(parts, built_in=not own, for_tables=[RowAdagrad(tables)] if tables else [])


def _own_parts(own: Choice, model: Transformer, config: OptimConfig) -> list[Optimizer]:
    title = f"The optimizer {config.name}"
    made = own(model, config.lr)
    parts = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(part, Optimizer) for part in parts):
        raise UserError(f"{title} returns a {type(made).__name__}. Return a torch optimizer, or a list of them.")
    groups = [group for part in parts for group in part.param_groups]
    covered = {weight for group in groups for weight in group["params"]}
    if left := [name for name, weight in model.named_parameters() if weight.requires_grad and weight not in covered]:
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise UserError(f"{title} leaves out the parameter {left[0]}{more}. Give it all of model.parameters().")
    if any("lr" not in group for group in groups):
        raise UserError(f'{title} has no "lr" in its groups, for the schedule to set. Put it in its defaults.')
    return parts


def _give_own_groups(optimizer: Optimizer, group_of: dict[Tensor, ParameterGroup], name: str) -> None:
    """Move each parameter for which an idea has set a learning rate or a weight decay into a group of its own."""
    for group in list(optimizer.param_groups):
        by_settings = defaultdict(list)
        for weight in group["params"]:
            how = group_of.get(weight, ParameterGroup())
            if not how.by_rows:  # a plug-in's optimizer was given those too
                by_settings[how.lr, how.weight_decay].append(weight)
        group["params"] = by_settings.pop((None, None), [])
        for (lr, decay), weights in by_settings.items():
            if decay and "weight_decay" not in group:
                raise UserError(
                    f'An idea sets a weight decay, but the groups of optim={name} have no "weight_decay". Add it.'
                )
            own = {key: value for key, value in {"lr": lr, "weight_decay": decay}.items() if value is not None}
            optimizer.add_param_group({**group, "params": weights, **own})


CHECKED_STEPS = 2000


def rate_factor(step: int, total_steps: int, config: OptimConfig, own: Choice | None = None) -> float:
    """Return the share of the peak learning rate for update number `step`, counted from 0."""
    warmup = min(1, (step + 1) / max(1, config.warmup))
    if own:
        return warmup * _own_factor(own, step / total_steps)
    if step < config.warmup or config.schedule == "constant":
        return warmup
    decay_start = max(config.warmup, total_steps * (1 - config.decay_fraction) if config.schedule == "wsd" else 0)
    done = max(0, step - decay_start) / max(1, total_steps - decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * left


def _own_factor(own: Choice, progress: float) -> float:
    factor = own(progress)
    with suppress(TypeError, ValueError, RuntimeError):  # It may be no number, or several.
        if 0 <= factor < math.inf:
            return float(factor)
    raise UserError(
        f"The schedule {own.definition.name} returns {factor} at progress {progress:.3g}. "
        "Return a number of 0 or more, by which lm multiplies optim.lr."
    )


def check_schedule(own: Choice, total_steps: int) -> None:
    title = f"The schedule {own.definition.name}"
    steps = [*range(0, total_steps, math.ceil(total_steps / CHECKED_STEPS)), total_steps - 1]
    first, again = ([_own_factor(own, step / total_steps) for step in steps] for _ in range(2))
    if first != again:
        raise UserError(f"{title} returns other values when it is asked twice. Make it depend on progress alone.")
    if not any(first) and total_steps > 1:
        raise UserError(f"{title} is 0 at every step, so nothing would be learnt. Return 1 for the peak learning rate.")


STEPS = 2


def check_optimizer(job: Job, make_model: Callable[[], Transformer]) -> None:
    """Check that a user's optimizer follows the learning rate, changes the weights, and resumes exactly."""
    config = job.config.optim
    title = f"The optimizer {config.name}"

    def build(model: Transformer, lr: float = config.lr) -> Combined:
        return build_optimizer(model, replace(config, lr=lr), job.hardware, job.own_code.optimizer)

    with blaming(title, "Its step() is called without a closure."), torch.random.fork_rng(devices=[]):
        model = make_model()
        other = make_model()
        optimizer = build(model)
        if optimizer.peak_rates == build(other, 2 * config.lr).peak_rates:
            raise UserError(f"{title} does not use its lr argument, so optim.lr would do nothing. Pass it on.")
        _take_steps(optimizer)
        if _same_weights(model, other):
            raise UserError(f"{title} changes no weight. Have its step() update them in place.")
        other.load_state_dict(model.state_dict())
        resumed = build(other)
        resumed.load_state_dict(require_storable(optimizer.state_dict(), f"{title}'s state"))
        _take_steps(optimizer)
        _take_steps(resumed)
        if not _same_weights(model, other):
            raise UserError(f"{title} would not resume exactly. Keep all its state in self.state or its groups.")
        _take_steps(optimizer, rate_factor=0.5)
        _take_steps(resumed)
        if _same_weights(model, other):
            raise UserError(f'{title} would ignore the schedule. Have its step() read group["lr"].')


def _take_steps(optimizer: Combined, rate_factor: float = 1) -> None:
    optimizer.scale_rates(rate_factor)
    torch.default_generator.manual_seed(0)
    for _ in range(STEPS):
        for weight in optimizer.weights:
            weight.grad = torch.randn_like(weight) / 100
        optimizer.step()


def _same_weights(one: Transformer, other: Transformer) -> bool:
    pairs = zip(one.parameters(), other.parameters(), strict=True)
    return all(torch.equal(ours.nan_to_num(), theirs.nan_to_num()) for ours, theirs in pairs)
