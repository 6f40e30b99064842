"""lm's decoder as a transformers model. An export carries a copy of this file, and of those it imports."""

from typing import Any

from torch import Tensor, nn
from transformers import Cache, DynamicCache, DynamicLayer, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from lm.model.config import ModelConfig
from lm.model.transformer import Transformer


class LmConfig(PreTrainedConfig):
    """`lm_settings` holds the fields of a ModelConfig."""

    model_type = "lm"


class LayerView:
    def __init__(self, cache: Cache, layer: int) -> None:
        self.cache, self.layer = cache, layer

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self.cache.update(keys, values, self.layer)


class CacheView:
    """A cache of transformers, as the decoder expects one.

    The document mask needs the ids so far. They are kept as one more layer, so that beam search reorders them too.
    """

    def __init__(self, cache: Cache, n_layers: int) -> None:
        if not isinstance(cache, DynamicCache):
            raise ValueError("This model needs the default cache. Leave out cache_implementation.")
        cache.layers.extend(DynamicLayer() for _ in range(n_layers + 1 - len(cache.layers)))
        *self.layers, self.ids = (LayerView(cache, layer) for layer in range(n_layers + 1))
        self.length = cache.get_seq_length()

    def extend(self, ids: Tensor) -> Tensor:
        as_keys = ids[:, None, :, None]
        return self.ids.extend(as_keys, as_keys)[0][:, 0, :, 0]


class LmForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = LmConfig
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: LmConfig) -> None:
        super().__init__(config)
        self.model = Transformer(ModelConfig(**config.lm_settings), config.vocab_size, config.eod_id)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.model.embedding

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,  # the same, before transformers renamed it
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache:
            cache = DynamicCache()
        view = None if cache is None else CacheView(cache, len(self.model.blocks))
        hidden = self.model(input_ids, mask=attention_mask, positions=position_ids, cache=view)
        logits = self.model.logits(hidden[:, -logits_to_keep:])
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutputWithPast(loss, logits, cache)
