"""Dealing a model's weights out to the optimizers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lm.errors import UserError
from lm.ideas.apply import parameter_groups
from lm.ideas.chosen import Choice
from lm.model.additions import ParameterGroup
from lm.model.transformer import Transformer
from lm.schema import OptimConfig
from lm.training.machine.hardware import Hardware
from lm.training.optimizers.muon import Muon
from lm.training.optimizers.row_adagrad import RowAdagrad

ParameterGroups = dict[Tensor, ParameterGroup]


class Combined(Optimizer):
    """Several optimizers as the one that Lightning's automatic optimization expects."""

    def __init__(self, parts: list[Optimizer], built_in: bool, for_tables: Sequence[Optimizer] = ()) -> None:
        self.parts = parts
        self.every_part = [*parts, *for_tables]
        self.built_in = built_in
        super().__init__([group for part in self.every_part for group in part.param_groups], {})
        self.peak_rates = [group["lr"] for group in self.param_groups]
        self.rates = self.peak_rates
        # An optimizer such as schedule-free AdamW trains at one point, and its eval() moves to the one to be scored.
        self.with_modes: list[Any] = [part for part in parts if hasattr(part, "eval") and hasattr(part, "train")]
        for part in self.with_modes:
            part.train()

    @property
    def weights(self) -> list[Tensor]:
        return [weight for group in self.param_groups for weight in group["params"] if weight.requires_grad]

    def scale_rates(self, factor: float) -> None:
        self.rates = [factor * peak for peak in self.peak_rates]
        for group, rate in zip(self.param_groups, self.rates, strict=True):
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


def _muon(group_of: ParameterGroups, config: OptimConfig, hardware: Hardware) -> Optimizer:
    stacks: dict[tuple[int, ...], list[Tensor]] = {(): []}  # checkpoints number the weights in this order
    for weight, how in group_of.items():
        if how.matrices:
            stacked = how.matrices if len(how.matrices) > 1 else ()
            stacks.setdefault(stacked, []).append(weight)
    groups = [{"params": weights, "stacked": stacked} for stacked, weights in stacks.items()]
    dtype = torch.bfloat16 if hardware.native_bf16 and hardware.precision != "fp32" else torch.float32
    return Muon(groups, config.lr, config.momentum, config.weight_decay, dtype)


def build_optimizer(model: Transformer, config: OptimConfig, hardware: Hardware, own: Choice | None = None) -> Combined:
    group_of = {weight: how for weight, how in parameter_groups(model).items() if weight.requires_grad}
    rest = {weight: how for weight, how in group_of.items() if not how.by_rows}
    if own:
        parts = _own_parts(own, model, config)
    elif config.name == "muon":
        others = [weight for weight, how in rest.items() if not how.matrices]
        parts = [_muon(rest, config, hardware), _adamw(others, config.lr * config.adamw_lr_ratio, config)]
    else:
        parts = [_adamw(list(rest), config.lr, config)]
    for part in parts:
        _give_own_groups(part, group_of, config.name)
    tables = [{"params": [weight], "lr": how.lr} for weight, how in group_of.items() if how.by_rows]
    return Combined(parts, built_in=not own, for_tables=[RowAdagrad(tables)] if tables else [])


def _own_parts(own: Choice, model: Transformer, config: OptimConfig) -> list[Optimizer]:
    title = f"The optimizer {config.name}"
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    made = own(model, config.lr)
    parts = list(made) if isinstance(made, list | tuple) else [made]
    if not all(isinstance(part, Optimizer) for part in parts):
        raise UserError(f"{title} returns a {type(made).__name__}. Return a torch optimizer, or a list of them.")
    groups = [group for part in parts for group in part.param_groups]
    covered = {weight for group in groups for weight in group["params"]}
    if left := [name for name, weight in trained.items() if weight not in covered]:
        more = f" and {len(left) - 1} more" if len(left) > 1 else ""
        raise UserError(f"{title} leaves out {left[0]}{more}. Give it all of model.parameters().")
    if any("lr" not in group for group in groups):
        raise UserError(f'{title} has no "lr" in its groups, for the schedule to set. Put it in its defaults.')
    return parts


def _give_own_groups(optimizer: Optimizer, group_of: ParameterGroups, name: str) -> None:
    """Move each parameter for which an idea has set a rate or a decay into a group that has it."""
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
