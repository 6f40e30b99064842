"""Running a model on made-up tokens: as it is, with its weights perturbed, or on a stand-in for a GPU."""

import functools
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from lm.ideas.apply import let_read, own_stream
from lm.model.config import ModelConfig
from lm.model.context import FINISHED, Context
from lm.model.hooks import Batch
from lm.model.init import forward_flops_per_token, stream_seed, weightless_model
from lm.model.transformer import Transformer
from lm.ops.dropout import random_state, random_states, replaying, seed_noise
from lm.ops.loss import Chunk

DEVICE = torch.device("meta")
CPU = torch.device("cpu")
aten = torch.ops.aten
INDEXING = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_
FROM_NUMBERS = torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor


class WrongDeviceError(RuntimeError):
    """A GPU would refuse this call."""


class StandIn(TorchDispatchMode):
    """A stand-in for a GPU. Inside, the meta device computes, and keeps to CUDA's rules for mixing with the CPU.

    That device has shapes and no values. So each storage is given a twin on the CPU, where the work is done. Code that
    asks for values, as routing tokens does, then runs as it would on a GPU.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [tensor for tensor in tensors_in((*args, *kwargs.values())) if tensor.is_meta]
        if not given and kwargs.get("device") != DEVICE:
            return func(*args, **kwargs)
        with self:  # in inference mode, a call arrives before torch has broken it up
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if given and func is not aten.copy_.default:
            _require_one_device(func, args, kwargs)
        if kwargs.get("generator") is not None:
            raise WrongDeviceError(f"{func.overloadpacket.__name__} gets a generator that is on the CPU")
        return self.compute(func, args, kwargs)

    def compute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        originals: dict[int, Tensor] = {}  # a call that works in place returns its argument

        def twin_of(tensor: Tensor) -> Tensor:
            twin = _cpu_twin(tensor) if tensor.is_meta else tensor
            originals[id(twin)] = tensor
            return twin

        target = kwargs.get("device")
        args, kwargs = tree_map_only(Tensor, twin_of, (args, kwargs | {"device": CPU} if target else kwargs))
        result = func(*args, **kwargs)
        if target == CPU:
            return result
        return tree_map_only(
            Tensor, lambda made: originals[id(made)] if id(made) in originals else _on_device(made), result
        )


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Find the tensors among an operation's arguments or results, which torch's pytree does far more slowly."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _require_one_device(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """As on CUDA, a CPU tensor is allowed only as indices, or as a single number that is only read."""
    if func.overloadpacket in INDEXING and args[0].is_meta:
        args = args[0], *args[2:]
    for place, argument in enumerate((*args, *kwargs.values())):
        is_written = place == 0 and func._schema.is_mutable
        for tensor in tensors_in(argument):
            if tensor.is_cpu and (tensor.dim() or is_written or tensor is not argument):
                name = func.overloadpacket.__name__
                raise WrongDeviceError(f"{name} gets a tensor of shape {tuple(tensor.shape)} that is on the CPU")


def _view_of(storage: Any, like: Tensor) -> Tensor:
    tensor = torch.empty(0, dtype=like.dtype, device=storage.device)
    tensor.set_(storage, like.storage_offset(), like.shape, like.stride())
    return tensor.conj() if like.is_conj() else tensor


def _cpu_twin(tensor: Tensor) -> Tensor:
    storage: Any = tensor.untyped_storage()
    if not hasattr(storage, "twin"):  # torch has made it without a call, as for a list of indices
        storage.twin = torch.zeros(storage.nbytes(), dtype=torch.uint8, device=CPU).untyped_storage()
    return _view_of(storage.twin, tensor)


def _on_device(values: Tensor) -> Tensor:
    storage: Any = torch.UntypedStorage(values.untyped_storage().nbytes(), device=DEVICE)
    storage.twin = values.untyped_storage()
    return _view_of(storage, values)


class _OutsideTheDispatcher(TorchFunctionMode):
    """Handles the calls that `StandIn` never sees."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (Tensor.numpy, Tensor.__array__) and args[0].is_meta and not kwargs.get("force"):
            raise WrongDeviceError("numpy gets a tensor that is not on the CPU")
        result = func(*args, **kwargs)
        if func in FROM_NUMBERS and result.is_meta and not isinstance(args[-1], Tensor):  # torch drops the numbers
            with torch.no_grad():
                result.copy_(torch.tensor(args[-1], dtype=result.dtype, device=CPU))
        return result


@contextmanager
def on_stand_in(model: nn.Module, stand_in: StandIn | None = None) -> Iterator[None]:
    """Inside, the model is on the stand-in. As on a GPU, its parameters stay the objects that they were."""
    future = torch.__future__
    with stand_in or StandIn(), _OutsideTheDispatcher(), ExitStack() as restore:
        restore.callback(future.set_swap_module_params_on_conversion, future.get_swap_module_params_on_conversion())
        future.set_swap_module_params_on_conversion(True)
        model.to(DEVICE)
        yield
        model.to(CPU)  # not after an error, whose traceback holds on to the weights


ROW_FLOPS = 1e9  # a large model is probed on less than its context, so that the checks take seconds
SHORTEST_PROBE = 32
FEW_TOKENS = 12  # so that tokens repeat, as they do in text
PASSES_WITH_CHANCE = 16  # an idea may skip work at random, or for a part of the run
TEXT_PARTS = 16


class Pass(NamedTuple):
    """The outcome of one forward pass over `ids`."""

    ids: Tensor
    logits: Tensor
    losses: list[Tensor]
    drew: bool  # whether an idea drew random numbers
    kept_state: bool  # whether it changed a buffer

    @property
    def loss(self) -> Tensor:
        return sum(self.losses, chunk_of(self.logits, self.ids).losses.mean())


class WithoutDropout(TorchFunctionMode):
    """Where tokens are routed, a later token can move an earlier one's dropout mask. That tells it nothing."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.dropout else func(*args, **(kwargs or {}))


class Probe:
    """Runs a model on random tokens, in rows of a given length, and leaves it as it was."""

    def __init__(self, model: Transformer, length: int | None = None) -> None:
        self.model = model.train(model.training)  # the parts that ideas have added take on its mode
        self.length = length or affordable_length(model.config, model.vocab_size)
        self.added_by_ideas = {name for names in model.additions.ideas.values() for name in names}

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

    def run(
        self, ids: Tensor, training: bool = False, seed: int = 0, progress: Tensor | None = None, **options: Any
    ) -> Pass:
        """Run one pass from that seed's random state and the same buffers, and leave both as they were."""
        model = self.model
        if model.training != training:  # setting the mode walks through every module
            model.train(training)
        progress = (progress_at(seed) if progress is None else progress) if training else FINISHED
        losses: list[Tensor] = []
        with self.seeded(seed) as buffers, torch.set_grad_enabled(training):
            start = random_state(model.device)
            logits = model.predict(ids, losses=losses, dropout_stream=start, progress=progress, **options).logits()
            if training and model.hooks.loss:
                chunk = chunk_of(logits, ids)
                losses.append((model.hooks.edited_losses(chunk, Context.of(ids, progress)) - chunk.losses).mean())
            kept_state = not all(_equal(kept, module._buffers[name]) for (module, name), kept in buffers.items())
            drew = not torch.equal(start, random_state(model.device))
            return Pass(ids, logits, losses, drew, kept_state)

    def batch(self, seed: int) -> Batch:
        """Draw a batch, and let the ideas edit it."""
        ids = self.ids(seed)
        with self.seeded(seed), own_stream(seed):
            return self.model.train().hooks.edited_batch(ids, ids.roll(-1, 1), progress_at(seed), self.model.vocab_size)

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
        """Move the weights that train, so that no gate stays at zero. A negative size moves them the other way."""
        with ExitStack() as restore:
            for name, weight in self.model.named_parameters():
                if not weight.requires_grad or (only is not None and name not in only):
                    continue
                start = weight.data
                restore.callback(setattr, weight, "data", start)
                generator = torch.Generator().manual_seed(stream_seed(seed, tuple(start.shape) if by_shape else name))
                noise = torch.randn(start.shape, generator=generator).to(start)
                fan_in = start.shape[1:].numel()
                if fan_in > 1:
                    weight.data = start + size * noise * fan_in**-0.5 / 2
                elif name in self.added_by_ideas:  # An idea's gate may start far from where it opens.
                    weight.data = size * (noise / 4 + noise.sign())
                else:
                    weight.data = start + size * noise / 4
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
    finite = (one + other).isfinite()
    one, other = (side.detach().float().where(finite, 0) for side in (one, other))
    return float((one - other).abs().max() / one.abs().max().clamp(min=1e-30))


def forward_flops(probe: Probe) -> int:
    """Count the FLOPs per token of a full context in training: matrix products, convolutions and attention."""
    context = probe.model.config.context
    long = _count(probe, probe.length)
    if probe.length == context:
        return round(long)
    half = probe.length // 2
    slope = (long - _count(probe, half)) / (probe.length - half)  # Attention's share grows in a straight line.
    return round(long + slope * (context - probe.length))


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
