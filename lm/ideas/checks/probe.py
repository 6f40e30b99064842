"""A model on the bench: run on made-up tokens, with its weights as they are or as training might leave them."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from lm.ideas.apply import let_read, own_stream
from lm.model.config import ModelConfig
from lm.model.context import FINISHED, Context
from lm.model.hooks import Batch
from lm.model.init import stream_seed, weightless_model
from lm.model.size import forward_flops_per_token
from lm.model.transformer import Transformer
from lm.ops.dropout import random_state, random_states, replaying, seed_noise
from lm.ops.loss import Chunk

ROW_FLOPS = 1e9  # a large model is probed on less than its context, so that the checks take seconds
SHORTEST_PROBE = 32
FEW_TOKENS = 12  # so that tokens repeat, as they do in text
PASSES_WITH_CHANCE = 16  # an idea may skip work at random, or for a part of the run
TEXT_PARTS = 16


class Pass(NamedTuple):
    logits: Tensor
    losses: list[Tensor]
    drew: bool  # whether an idea drew random numbers
    kept_state: bool  # whether it changed a buffer

    def loss(self, ids: Tensor) -> Tensor:
        return sum(self.losses, chunk_of(self.logits, ids).losses.mean())


class WithoutDropout(TorchFunctionMode):
    """Where tokens are routed, a later token can move an earlier one's dropout mask. That tells it nothing."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


class Probe:
    """A model, and the length of the rows that it is tried on."""

    def __init__(self, model: Transformer, length: int | None = None) -> None:
        self.model = model
        self.length = length or affordable_length(model.config, model.vocab_size)

    def ids(self, seed: int) -> Tensor:
        """Draw two rows of tokens. Odd seeds use few tokens, and the end of a document among them."""
        generator = torch.Generator().manual_seed(seed)
        choices = torch.randperm(self.model.vocab_size, generator=torch.Generator().manual_seed(0))
        if seed % 2:
            choices = torch.cat((choices[:FEW_TOKENS], torch.tensor([self.model.eod_id])))
        return choices[torch.randint(len(choices), (2, self.length), generator=generator)].to(self.model.device)

    @functools.cached_property
    def through_a_run(self) -> list[Pass]:
        """The same training pass in a run's middle, at its start and at its end."""
        return [self.run(self.ids(0), training=True, progress=progress_at(seed)) for seed in range(3)]

    @property
    def draws(self) -> bool:
        """Whether an idea draws random numbers in training."""
        return any(done.drew for done in self.through_a_run)

    @property
    def varies(self) -> bool:
        """Whether its output varies by chance or over the run, so that one pass may not show all that it does."""
        first, *later = (done.logits for done in self.through_a_run)
        return self.draws or not all(torch.equal(first, other) for other in later)

    def run(self, ids: Tensor, training: bool, seed: int = 0, progress: Tensor | None = None, **options: Any) -> Pass:
        """Run one pass from that seed's random state and the same buffers, and leave both as they were."""
        model = self.model.train(training)
        progress = (progress_at(seed) if progress is None else progress) if training else FINISHED
        losses: list[Tensor] = []
        with self.seeded(seed) as buffers, torch.set_grad_enabled(training):
            start = random_state(model.device)
            logits = model.predict(ids, losses=losses, dropout_stream=start, progress=progress, **options).logits()
            if training and model.hooks.loss:
                chunk = chunk_of(logits, ids)
                losses.append((model.hooks.edited_losses(chunk, Context.of(ids, progress)) - chunk.losses).mean())
            kept_state = not all(_equal(kept, module._buffers[name]) for (module, name), kept in buffers.items())
            return Pass(logits, losses, drew=not torch.equal(start, random_state(model.device)), kept_state=kept_state)

    def batch(self, seed: int) -> Batch:
        """Draw a batch, and let the ideas edit it."""
        ids = self.ids(seed)
        with self.seeded(seed), own_stream(seed):
            hooks = self.model.train().hooks
            return hooks.edited_batch(ids, ids.roll(-1, 1), progress_at(seed), self.model.vocab_size)

    def read_text(self, seed: int = 0) -> None:
        """Let the ideas read a made-up training text, in which some tokens are common."""
        if readers := self.model.readers():
            tokens = torch.cat([self.ids(seed + part).flatten() for part in range(TEXT_PARTS)])
            let_read(readers, tokens, torch.ones(len(tokens)), seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[dict[tuple[nn.Module, str], Tensor | None]]:
        """Inside, the model has copies of its buffers. Yields the originals."""
        device = self.model.device
        buffers = {(module, name): kept for module in self.model.modules() for name, kept in module._buffers.items()}
        with ExitStack() as restore, replaying(random_states(device)):
            for (module, name), kept in buffers.items():
                restore.callback(module._buffers.update, {name: kept})
                module._buffers[name] = None if kept is None else kept.clone()
            seed_noise(seed, device)
            yield buffers

    @contextmanager
    def perturbed(
        self, seed: int, size: float = 1, only: Collection[str] | None = None, by_shape: bool = False
    ) -> Iterator[None]:
        """Move the weights that train, so that every gate is open. A negative size opens what a positive one shuts."""
        own = {name for names in self.model.additions.ideas.values() for name in names}
        with ExitStack() as restore:
            for name, weight in self.model.named_parameters():
                if not weight.requires_grad or (only is not None and name not in only):
                    continue
                start = weight.data
                restore.callback(setattr, weight, "data", start)
                generator = torch.Generator().manual_seed(stream_seed(seed, tuple(start.shape) if by_shape else name))
                noise = torch.randn(start.shape, generator=generator).to(start)
                if start.dim() > 1 and start.numel() > start.size(0):
                    weight.data = start + size * noise * (start.numel() / start.size(0)) ** -0.5 / 2
                else:  # an idea's gate may start far from where it opens
                    weight.data = size * (noise / 4 + noise.sign()) if name in own else start + size * noise / 4
            yield


def progress_at(seed: int) -> Tensor:
    """Return a point of the run: the middle, the start and the end, and then ones spread evenly between."""
    return torch.tensor((0.5, 0.0, 0.999)[seed] if seed < 3 else seed * 0.618034 % 1)


def chunk_of(logits: Tensor, ids: Tensor) -> Chunk:
    logits = logits.flatten(0, 1).float()
    targets = ids.roll(-1, 1).flatten()
    return Chunk(logits, targets, F.cross_entropy(logits, targets, reduction="none"))


def affordable_length(config: ModelConfig, vocab_size: int) -> int:
    length = int(ROW_FLOPS / forward_flops_per_token(weightless_model(config, vocab_size)))
    return min(config.context, max(SHORTEST_PROBE, length))


def _equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


def relative_error(one: Tensor, other: Tensor) -> float:
    """Return the largest difference over the largest value. What is not finite on either side is left out."""
    one, other = (side.detach().float().where((one + other).isfinite(), 0) for side in (one, other))
    return float((one - other).abs().max() / one.abs().max().clamp(min=1e-30))


def forward_flops(probe: Probe) -> int:
    """Count the FLOPs per token of a full context in training: matrix products, convolutions and attention."""
    context = probe.model.config.context
    long = _count(probe, probe.length)
    if probe.length == context:
        return round(long)
    short = _count(probe, probe.length // 2)  # attention's share grows in a straight line
    return round(long + (long - short) * (context - probe.length) / (probe.length - probe.length // 2))


def _count(probe: Probe, length: int) -> float:
    passes = PASSES_WITH_CHANCE if probe.varies else 1
    model = probe.model.train()
    ids = probe.ids(0)[:, :length]
    known = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, *_, **__: 4 * q.numel() * k[2]}
    counter = FlopCounterMode(display=False, custom_mapping=known)
    # The counter does not know oneDNN's recurrent kernels, and without gradients attention is one call.
    with warnings.catch_warnings(action="ignore"), torch.backends.mkldnn.flags(enabled=False), torch.no_grad(), counter:
        for seed in range(passes):
            seed_noise(seed, ids.device)
            model.predict(ids, progress=torch.tensor((seed + 0.5) / passes)).logits()
    return counter.get_total_flops() / ids.numel() / passes
