"""lm's decoder as a transformers model. An export carries a copy of this file, and of those it imports."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from lm.convert.exporting.plugin_api import IDEAS
from lm.ideas.apply import apply_ideas
from lm.model.config import ModelConfig
from lm.model.context import Cursor
from lm.model.init import fresh_model
from lm.model.transformer import Transformer


class LmConfig(PreTrainedConfig):
    """`lm_settings` holds the fields of a ModelConfig."""

    model_type = "lm"


class CacheView:
    """A cache of transformers, as the decoder expects one. Each slot is a layer, so beam search reorders them all."""

    def __init__(self, cache: Cache) -> None:
        if not isinstance(cache, DynamicCache):
            raise ValueError("This model needs the default cache. Leave out cache_implementation.")
        self.cache = cache
        self.length = cache.get_seq_length()

    def extend(self, slot: int, new: Tensor, dim: int) -> Tensor:
        self.cache.layers.extend(DynamicLayer() for _ in range(slot + 1 - len(self.cache.layers)))
        by_time = new.movedim(dim, 1)
        as_keys = by_time.reshape(len(new), 1, new.size(dim), -1)
        whole, _ = self.cache.update(as_keys, as_keys[..., :1], slot)
        return whole.view(len(new), -1, *by_time.shape[2:]).movedim(1, dim)


def _decoder(config: LmConfig) -> Transformer:
    shape = ModelConfig(**config.lm_settings), config.vocab_size, config.eod_id
    ideas = {}
    for name, idea in config.lm_ideas.items():
        tuples = {key: tuple(value) for key, value in idea["options"].items() if key in idea["tuples"] and value}
        ideas[name] = functools.partial(IDEAS[idea["function"]], **(idea["options"] | tuples))
    with torch.device("cpu"):  # an idea edits real weights, and transformers builds without any
        model = apply_ideas(fresh_model(*shape, seed=config.lm_ideas_seed), ideas, config.lm_ideas_seed)
    model.size_buffers(config.lm_buffer_shapes)
    return model


class LmForCausalLM(PreTrainedModel, GenerationMixin):
    """What AutoModelForCausalLM loads."""

    config_class = LmConfig
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: LmConfig) -> None:
        super().__init__(config)
        self.model = _decoder(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        if any(isinstance(value, Cache) for value in kwargs.values()):  # ignored, it would give wrong logits
            raise TypeError("Pass the cache as cache=, with transformers 5.27 or later.")
        padded = attention_mask is not None and bool((attention_mask[:, 1:] > attention_mask[:, :-1]).any())
        if not self.config.lm_cacheable and (use_cache or cache is not None or padded):
            raise ValueError(
                "An idea in this model needs whole texts. Set use_cache=False, and do not pad on the left."
            )
        if cache is None and use_cache:
            cache = DynamicCache()
        view: Any = None if cache is None else CacheView(cache)
        cursor = view and Cursor(view, input_ids)
        prediction = self.model.predict(input_ids, cursor=cursor, mask=attention_mask, positions=position_ids)
        logits = prediction.logits(last=logits_to_keep)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache)
