"""A model that transformers computes, in the place of lm's own blocks."""

import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn

from lm.errors import UserError, import_extra
from lm.model.context import Context
from lm.model.transformer import Transformer

FOR_IDEAS = (
    *("config", "vocab_size", "eod_id", "optimize"),
    *("mix_in", "read_text", "edit_batch", "edit_logits", "edit_loss", "average_weights"),
)


def without_code(settings: dict[str, Any]) -> Any:
    """Read a config's JSON without the keys by which transformers would run code, such as a kernel from the hub."""
    if "__float__" in settings:  # its way to write infinity
        return float(settings["__float__"])
    return {key: value for key, value in settings.items() if "implementation" not in key and key != "auto_map"}


class PublishedModel(Transformer):
    """`config.published` is JSON with transformers' `config`, and with two facts that the import has measured.

    They are `plain_head`, if one matrix makes the logits, and `cacheable`, if keys and values are all its state.
    """

    def _add_parts(self) -> None:
        transformers = import_extra("transformers", "hf")
        self.facts = json.loads(self.config.published or "", object_hook=without_code)
        theirs = transformers.AutoConfig.for_model(**self.facts["config"])
        text = theirs.get_text_config()
        text.vocab_size = self.vocab_size
        if (getattr(text, "pad_token_id", 0) or 0) >= self.vocab_size:  # planning tries a small vocabulary
            text.pad_token_id = None
        # The weights come later, but buffers such as the rotary rates are computed here and never stored.
        with torch.device("cpu"), import_extra("accelerate", "hf").init_empty_weights(include_buffers=False):
            self.network = transformers.AutoModelForCausalLM.from_config(
                theirs, dtype=torch.float32, trust_remote_code=False
            )
        self.network.tie_weights()
        self.embedding = self.norm = nn.Identity()
        self.blocks = nn.ModuleList()

    @property
    def head(self) -> Any:
        return self.network.get_output_embeddings()

    @property
    def head_matrix(self) -> Tensor | None:
        return super().head_matrix if self.facts["plain_head"] else None

    @property
    def cacheable(self) -> bool:
        return self.facts["cacheable"] and super().cacheable

    def for_ideas(self) -> Any:
        return _WithoutParts(**{name: getattr(self, name) for name in FOR_IDEAS})

    def forward(self, ids: Tensor, context: Context, *_: object) -> Tensor:  # type: ignore[override]
        inputs: dict[str, Any] = {"use_cache": bool(context.cursor)}
        if cursor := context.cursor:
            # The keys and values stay in lm's cache. Layers with a sliding window mask what lies outside it.
            transformers = import_extra("transformers", "hf")
            layer = transformers.DynamicLayer()
            layer.get_seq_length = lambda: context.length - ids.size(1)
            cache = inputs["cache"] = transformers.Cache(layers=[layer])
            cache.update = lambda keys, values, *_, **__: (cursor.extend(keys, 2), cursor.extend(values, 2))
        if context.mask is not None:  # the last token sees all that is not padding
            inputs["attention_mask"] = context.mask[:, 0, -1].expand(len(ids), -1).long()
            inputs["position_ids"] = context.positions
        return self.network.get_decoder()(input_ids=ids, **inputs)[0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the network with its body left out, so that it applies any cap or scale of its own."""
        rows = hidden.reshape(1, -1, hidden.size(-1))
        with patch.object(self.network.get_decoder(), "forward", lambda *_, **__: _Output([rows])):
            output = self.network(input_ids=rows.new_zeros(rows.shape[:2], dtype=torch.long), use_cache=False)
        return output.logits.view(*hidden.shape[:-1], -1)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        """A weight that is tied to another is stored once."""
        state = super().state_dict(*arguments, **options)
        tied = tuple(f"network.{name}" for name in self.network.all_tied_weights_keys)
        return {name: value for name, value in state.items() if not name.endswith(tied)}

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        ties = self.network.all_tied_weights_keys.items()
        tied = {f"network.{name}": state_dict[key] for name, to in ties if (key := f"network.{to}") in state_dict}
        loaded = super().load_state_dict({**state_dict, **tied}, strict, assign)
        if assign:
            self.network.tie_weights()
        return loaded


class _Output(list[Tensor]):
    """Stands for the output of a network's body, and has only the hidden states."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


class _WithoutParts(SimpleNamespace):
    """What an idea is given. One that edited only the parts that it found would do less than it says."""

    def __getattr__(self, name: str, *_: object) -> NoReturn:
        raise UserError(
            f"It needs model.{name}, which only lm's own architectures have, and transformers computes this model. "
            "Leave it out. Ideas that call model.mix_in, or that edit the batch, the logits or the loss, work on any "
            "model."
        )

    __setattr__ = __getattr__
