"""What ideas add to a model outside its layers: parameter groups, and edits of the batch, the logits and the loss."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lm.errors import UserError
from lm.model.context import Context
from lm.model.mixer import Mixer
from lm.ops import IGNORE
from lm.ops.loss import Chunk


@dataclass(frozen=True)
class ParameterGroup:
    """The settings by which a parameter is optimized, like those of a group in torch. None is the run's own."""

    matrices: tuple[int, ...] = ()  # the heights of the matrices that Muon finds stacked in it; empty for AdamW
    lr: float | None = None
    weight_decay: float | None = None
    by_rows: bool = False  # a table for RowAdagrad, whatever the run's optimizer


@dataclass
class Additions:
    """What the ideas and adapters have recorded about a model."""

    ideas: dict[str, list[str]] = field(default_factory=dict)  # each with the names of the parameters that it made
    parameter_groups: dict[str, ParameterGroup] = field(default_factory=dict)  # by parameter name
    empty_buffers: set[str] = field(default_factory=set)  # which the training text may fill to any size
    cacheable: bool = True  # false if an idea gives other results under the cache, or beside padding
    frozen: set[str] = field(default_factory=set)  # the weights under adapters, which a checkpoint leaves out


Reader = Callable[[Tensor, Tensor], object]


@dataclass(frozen=True)
class Batch:
    """All the rows of one training step. Each tensor is (batch, time)."""

    inputs: Tensor
    targets: Tensor  # IGNORE where the config masks a token
    weights: Tensor  # how much each target counts in the mean loss

    replace = dataclasses.replace


class Hooks(nn.Module):
    """A module, so that the weights and buffers of an edit are trained, moved and saved with the model."""

    def __init__(self) -> None:
        super().__init__()
        self.batch = nn.ModuleList()
        self.logits = nn.ModuleList()
        self.loss = nn.ModuleList()
        self.mixer = Mixer()
        self.readers: list[Reader] = []
        self.averaging: Callable[[int, float], float] | None = None

    @torch.no_grad()
    def edited_batch(self, inputs: Tensor, targets: Tensor, progress: Tensor, vocab_size: int) -> Batch:
        batch = Batch(inputs.clone(), targets.clone(), (targets != IGNORE).float())
        for edit in self.batch:
            batch = _checked(edit(batch, Context.of(batch.inputs, progress)), inputs, vocab_size)
        return batch

    def edited_losses(self, chunk: Chunk, context: Context) -> Tensor:
        for edit in self.loss:
            losses = edit(chunk, context)
            if _shape(losses) != _shape(chunk.losses):
                raise UserError(
                    f"The function given to model.edit_loss returns {_shape(losses)}. Return one loss for each token, "
                    f"of shape {_shape(chunk.losses)}: lm takes the mean."
                )
            chunk = dataclasses.replace(chunk, losses=losses)
        return chunk.losses

    def share(self, step: int, progress: float) -> float:
        """Return how much this step's weights count in the running average."""
        share = self.averaging(step, progress) if self.averaging else 1
        if not isinstance(share, int | float) or not 0 <= share <= 1:
            raise UserError(
                f"The function given to model.average_weights returns {share} at step {step}. "
                "Return a number from 0 to 1."
            )
        return float(share)


def _shape(value: object) -> object:
    return tuple(value.shape) if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _checked(batch: object, inputs: Tensor, vocab_size: int) -> Batch:
    returns = "The function given to model.edit_batch returns"
    if not isinstance(batch, Batch):
        raise UserError(f"{returns} {_shape(batch)}. Return batch.replace(inputs=..., weights=...).")
    for name, value in vars(batch).items():
        if _shape(value) != _shape(inputs):
            raise UserError(
                f"{returns} {_shape(value)} as batch.{name}. Keep its shape, {_shape(inputs)}; "
                "to leave a token out, give it a weight of 0."
            )
    if batch.inputs.is_floating_point() or batch.targets.is_floating_point():
        raise UserError(f"{returns} fractions as tokens. Keep batch.inputs and batch.targets whole numbers.")
    counted = batch.targets != IGNORE
    if inputs.is_cpu:  # a GPU would have to be waited for
        ids = torch.cat((batch.inputs.flatten(), batch.targets[counted]))
        if not ((ids >= 0) & (ids < vocab_size)).all():
            raise UserError(f"{returns} a token outside the vocabulary. Use ids from 0 to {vocab_size - 1}.")
        if not (batch.weights.isfinite() & (batch.weights >= 0)).all():
            raise UserError(f"{returns} a weight that is negative or not finite. Use weights of 0 or more.")
    return Batch(batch.inputs.long(), batch.targets.long(), batch.weights.float() * counted)
