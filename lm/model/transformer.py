"""The model as ideas and training see it, which users know as `lm.Model`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from lm.errors import UserError
from lm.model.causal_lm import Ensemble, Prediction, Predictor
from lm.model.config import ModelConfig
from lm.model.context import BlockOutput, Context, call_block, call_part, new_context
from lm.model.decoder import Decoder
from lm.model.hooks import Additions, Batch, Hooks, Reader
from lm.model.layers import Head, as_module
from lm.model.mixer import ExpertFunction, Mixture


class Transformer(Decoder):
    """A decoder with the methods that ideas call, and with the other members of its ensemble. It is a `CausalLM`."""

    def __init__(self, config: ModelConfig, vocab_size: int, eod_id: int = 0) -> None:
        super().__init__(config, vocab_size, eod_id)
        self.context_length = config.context
        self.max_length = config.max_length
        alone = replace(config, members=1)
        self.others: Any = nn.ModuleList(Transformer(alone, vocab_size, eod_id) for _ in range(config.members - 1))
        self.hooks = Hooks()
        self.additions = Additions()
        self.requests: list[tuple[list[Tensor], dict[str, Any]]] = []  # from `optimize`, until the idea has returned

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def cacheable(self) -> bool:
        return self.additions.cacheable

    @property
    def members(self) -> list["Transformer"]:
        """The networks of the ensemble, each of which trains alone."""
        return [self, *self.others]

    @property
    def head_matrix(self) -> Tensor | None:
        """The head's weight, if multiplying by that is all that it takes to make the logits."""
        head = self.head
        kind = type_before_parametrizations(head)
        plain = kind is Head or (kind is nn.Linear and head.bias is None)
        hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head) or self.hooks.logits
        return head.weight if plain and not hooked else None

    def for_ideas(self) -> "Transformer":
        """Return what an idea is given to edit."""
        return self

    def predict(self, ids: Tensor, **inputs: Any) -> Prediction:
        """Predict with the whole model. The ensemble and the mixer take no part in training."""
        predict: Predictor = self.predict_alone
        if self.others and not self.training:
            predict = Ensemble([member.predict_alone for member in self.members])
        if self.hooks.mixer.voters and not self.training:
            predict = Mixture(predict, self.hooks.mixer)
        return predict(ids, **inputs)

    def predict_alone(
        self, ids: Tensor, run_block: Callable[..., BlockOutput] = call_block, **inputs: Any
    ) -> Prediction:
        """Predict with this network and the ideas' edits of its logits. `inputs` are those of `new_context`."""
        context = new_context(self.config, self.eod_id, ids, **inputs)
        hidden = context.hidden = self(ids, context, run_block)
        if not self.hooks.logits:
            return Prediction(hidden, hidden, self.logits)
        logits = self.logits(hidden).float()
        for edit in self.hooks.logits:
            logits = call_part(edit, logits, context)
        return Prediction(hidden, logits)

    def trained_state(self) -> dict[str, Tensor]:
        """Return the state without the weights that are frozen under adapters."""
        return {name: value for name, value in self.state_dict().items() if name not in self.additions.frozen}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        self.size_buffers({name: value.shape for name, value in state_dict.items()})
        frozen = {name: self.get_parameter(name) for name in self.additions.frozen}
        return super().load_state_dict({**frozen, **state_dict}, strict, assign)

    def size_buffers(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Give the buffers that ideas have left empty their stored shapes."""
        for name in self.additions.empty_buffers & shapes.keys():
            owner, _, own_name = name.rpartition(".")
            setattr(self.get_submodule(owner), own_name, self.get_buffer(name).new_zeros(shapes[name]))

    def optimize(
        self,
        part: nn.Module | Tensor,
        lr: float | None = None,
        weight_decay: float | None = None,
        adamw: bool = False,
        by_rows: bool = False,
    ) -> None:
        """For an idea: give a parameter, or all of a module's, its own peak rate, decay or optimizer."""
        if not isinstance(part, nn.Module | nn.Parameter) or min(lr or 0, weight_decay or 0) < 0:
            raise UserError("model.optimize takes a module or an nn.Parameter, and numbers of 0 or more.")
        if by_rows and (not isinstance(part, nn.Embedding) or lr is None or weight_decay or adamw):
            raise UserError("model.optimize with by_rows=True takes an nn.Embedding and its lr, and nothing else.")
        asked = {"lr": lr, "weight_decay": weight_decay, "matrices": () if adamw else None, "by_rows": by_rows or None}
        parameters: list[Tensor] = list(part.parameters()) if isinstance(part, nn.Module) else [part]
        self.requests.append((parameters, {name: value for name, value in asked.items() if value is not None}))

    def edit_batch(self, edit: Callable[[Batch, Context], Batch]) -> None:
        """For an idea: train on `edit(batch, context)` in place of each step's batch."""
        self.hooks.batch.append(as_module(edit))

    def edit_logits(self, edit: Callable[..., Tensor]) -> None:
        """For an idea: predict by `edit(logits, context)`, of shape (batch, time, vocab_size)."""
        self.hooks.logits.append(as_module(edit))

    def edit_loss(self, edit: Callable[..., Tensor]) -> None:
        """For an idea: train on `edit(chunk, context)`, one loss for each token, in place of the cross-entropy."""
        self.hooks.loss.append(as_module(edit))

    def mix_in(self, vote: ExpertFunction, sets: int) -> None:
        """For an idea: outside training, interpolate with the `sets` expert distributions of `vote(past)`."""
        self.hooks.mixer.add(as_module(vote), sets)

    def read_text(self, read: Reader) -> None:
        """For an idea: call `read(tokens, weights)` on the training text, before the first step."""
        self.hooks.readers.append(read)

    def readers(self) -> list[Reader]:
        return [*(read for member in self.members for read in member.hooks.readers), *self.hooks.mixer.readers]

    def average_weights(self, share: Callable[[int, float], float]) -> None:
        """For an idea: score and keep an average, to which each step's weights add `share(step, progress)`."""
        if self.hooks.averaging or not callable(share):
            raise UserError(
                "model.average_weights takes a function of (step, progress), and only one idea may call it."
            )
        self.hooks.averaging = share
