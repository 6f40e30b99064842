"""Dropout in two halves: draw the noise, then apply it. The first is serial, and the second can be fused."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

LEVELS = 2**16


def draw_noise(shape: Sequence[int], device: torch.device) -> Tensor:
    """Draw uniform int16 values from the device's default generator."""
    if device.type != "cpu":
        return torch.randint(-LEVELS // 2, LEVELS // 2, tuple(shape), dtype=torch.int16, device=device)
    # The CPU generator is serial and costs the same for any width, so cut four values from each word.
    count = math.prod(shape)
    words = torch.randint(-(2**63), 2**63 - 1, ((count + 3) // 4,))
    return words.view(torch.int16)[:count].view(*shape)


def _device_module(device: torch.device) -> Any:
    """Return the module that has the device's generator. The stand-in for a GPU draws from the CPU's."""
    return torch if device.type in ("cpu", "meta") else torch.get_device_module(device)


def seed_noise(seed: int, device: torch.device) -> None:
    """Seed the device's generator, and the CPU's, from which `torch.rand(())` draws wherever the model is."""
    torch.default_generator.manual_seed(seed)
    if (module := _device_module(device)) is not torch:
        module.manual_seed(seed)


def random_state(device: torch.device) -> Tensor:
    return _device_module(device).get_rng_state()


def random_states(device: torch.device) -> dict[torch.device, Tensor]:
    """Return the state of every generator that `seed_noise` seeds."""
    return {place: random_state(place) for place in (device, torch.device("cpu"))}


def swap_random_state(state: Tensor, device: torch.device) -> Tensor:
    """Put `state` into the device's default generator, and return what was there."""
    before = random_state(device)
    _device_module(device).set_rng_state(state)
    return before


@contextmanager
def replaying(states: Mapping[torch.device, Tensor]) -> Iterator[None]:
    """Draw from these earlier states, and then go on as if nothing had been drawn."""
    before = {device: swap_random_state(state, device) for device, state in states.items()}
    try:
        yield
    finally:
        for device, state in reversed(before.items()):  # Two of the devices may share one generator.
            swap_random_state(state, device)


def dropout(x: Tensor, noise: Tensor | None, rate: float) -> Tensor:
    if noise is None:
        return x
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    kept = noise >= dropped - LEVELS // 2
    return x * kept.to(x.dtype) * (LEVELS / (LEVELS - dropped))
