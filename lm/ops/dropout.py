"""Dropout in two halves: draw the noise, then apply it. The first is serial, and the second can be fused."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

LEVELS = 2**16


def draw_noise(shape: Sequence[int], device: torch.device) -> Tensor:
    """Uniform int16 values from the device's default generator."""
    if device.type != "cpu":
        return torch.randint(-LEVELS // 2, LEVELS // 2, tuple(shape), dtype=torch.int16, device=device)
    # The CPU generator is serial and costs the same for any width, so cut four values from each word.
    count = math.prod(shape)
    words = torch.randint(-(2**63), 2**63 - 1, (-(-count // 4),))
    return words.view(torch.int16)[:count].view(*shape)


def seed_noise(seed: int, device: torch.device) -> None:
    (torch.default_generator if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed)


def random_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state()


def swap_random_state(state: Tensor, device: torch.device) -> Tensor:
    """Put `state` into the device's default generator, and return what was there."""
    before = random_state(device)
    (torch if device.type == "cpu" else torch.get_device_module(device)).set_rng_state(state)
    return before


@contextmanager
def replaying(states: Mapping[torch.device, Tensor]) -> Iterator[None]:
    """Draw from these earlier states, and then go on as if nothing had been drawn."""
    before = {device: swap_random_state(state, device) for device, state in states.items()}
    try:
        yield
    finally:
        for device, state in before.items():
            swap_random_state(state, device)


def dropout(x: Tensor, noise: Tensor | None, rate: float) -> Tensor:
    if noise is None:
        return x
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    kept = noise >= dropped - LEVELS // 2
    return x * kept.to(x.dtype) * (LEVELS / (LEVELS - dropped))
