"""Optimizers and the learning-rate schedule."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lm.config.schema import OptimConfig
from lm.model.blocks import Attention
from lm.training.hardware import Hardware
from lm.training.muon import Muon


def rate_factor(step: int, total_steps: int, config: OptimConfig) -> float:
    """The share of the peak rate for update number `step`, counted from 0."""
    if step < config.warmup:
        return (step + 1) / config.warmup
    decay_start = max(config.warmup, total_steps * (1 - config.decay_fraction) if config.schedule == "wsd" else 0)
    done = max(0, step - decay_start) / max(1, total_steps - decay_start)
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.final_lr_ratio + (1 - config.final_lr_ratio) * left


class Combined(Optimizer):
    """Several optimizers as the one that Lightning's automatic optimization expects."""

    def __init__(self, parts: list[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts
        self.peak_rates = [group["lr"] for group in self.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, peak in zip(self.param_groups, self.peak_rates, strict=True):
            group["lr"] = factor * peak

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for part in self.parts:
            part.step()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Only what was learnt: the settings come from the config, and may suit another device."""
        return {"parts": [part.state_dict()["state"] for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict({**part.state_dict(), "state": state})
        self.param_groups = [group for part in self.parts for group in part.param_groups]  # loading replaced them


def _adamw(parameters: list[Tensor], lr: float, config: OptimConfig) -> Optimizer:
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(config.betas[0], config.betas[1]), fused=True)


def _without(parameters: Iterable[Tensor], taken: Iterable[Tensor]) -> list[Tensor]:
    excluded = set(taken)
    return [parameter for parameter in parameters if parameter not in excluded]


def build_adamw(model: nn.Module, config: OptimConfig, hardware: Hardware) -> list[Optimizer]:
    return [_adamw(list(model.parameters()), config.lr, config)]


def build_muon(model: nn.Module, config: OptimConfig, hardware: Hardware) -> list[Optimizer]:
    matrices = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    # Orthogonalised as one matrix, v's far larger gradient would take nearly all of the update from q and k.
    qkv = [module.qkv.weight for module in model.modules() if isinstance(module, Attention)]
    groups: list[dict[str, Any]] = [{"params": _without(matrices, qkv)}, {"params": qkv, "stacked": 3}]
    dtype = torch.bfloat16 if hardware.native_bf16 and hardware.precision != "fp32" else torch.float32
    return [
        Muon(groups, config.lr, config.momentum, config.weight_decay, dtype),
        _adamw(_without(model.parameters(), matrices), config.lr * config.adamw_lr_ratio, config),
    ]


BUILDERS = {"muon": build_muon, "adamw": build_adamw}


def build_optimizer(model: nn.Module, config: OptimConfig, hardware: Hardware) -> Combined:
    return Combined(BUILDERS[config.name](model, config, hardware))
