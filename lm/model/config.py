"""The model's settings. A field left at None takes its family's value."""

import math
from dataclasses import dataclass, replace
from typing import Annotated

from lm.errors import require, require_positive
from lm.keys import Kind, OneOf, require_choices

FAMILY_ACTIVATIONS = {"llama": "swiglu", "gpt2": "gelu", "gemma": "geglu", "transformers": "swiglu"}
# Beyond any published model. They turn a slip of the finger into a message, before anything is built.
LARGEST = {
    "n_layers": 1_024,
    "d_model": 32_768,
    "n_heads": 1_024,
    "n_kv_heads": 1_024,
    "head_dim": 32_768,
    "d_ff": 262_144,
    "d_ple": 32_768,
    "context": 1_048_576,
    "memory": 1_048_576,
    "members": 64,
    "rope_base": 10**12,
    "norm_eps": 1,
}


@dataclass
class ModelConfig:
    """The `model.*` keys."""

    # The model's family. `transformers` is only for imported models.
    arch: Annotated[str, OneOf(*FAMILY_ACTIVATIONS)] = "llama"
    # The number of layers.
    n_layers: int = 6
    # The width.
    d_model: int = 256
    # The number of attention heads.
    n_heads: int = 4
    # The feed-forward width. By default, it is about 8/3 of the width, or 4 times the width in `gpt2`.
    d_ff: int | None = None
    # The length of a training sequence, in tokens.
    context: int = 512
    # The feed-forward activation. By default, the family decides.
    activation: Annotated[str | None, OneOf("swiglu", "geglu", "gelu", "gelu_tanh")] = None
    # Whether linear layers have biases. By default, only those of `gpt2` do.
    bias: bool | None = None
    # The dropout on the embedding, and on each attention and feed-forward output.
    dropout: float = 0.1
    # The dropout on attention weights. By default it is 0, but `gpt2` uses `model.dropout`.
    attn_dropout: float | None = None
    # Normalize the queries and keys. `gemma` always does.
    qk_norm: bool = False
    # Add per-layer embeddings (PLE), which give each layer its own table of tokens.
    ple: bool = False
    # The width of the per-layer embeddings.
    d_ple: int = 64
    # Whether PLE comes from its `table`, from a `projection` of the token embedding, or from `both`.
    ple_source: Annotated[str, OneOf("both", "table", "projection")] = "both"
    # Keep attention from crossing into another document.
    doc_mask: bool = False
    # The number of key and value heads, by default `model.n_heads`.
    n_kv_heads: int | None = None
    # The size of one head, by default the width divided by the number of heads.
    head_dim: int | None = None
    # The base of the rotary position embeddings.
    rope_base: float = 10_000.0
    # The epsilon of each norm, by default 1e-6, or 1e-5 in `gpt2`.
    norm_eps: float | None = None
    # The output layer shares its weights with the token embedding.
    tied_head: bool = True
    # How many tokens the model reads at once outside training, by default its context. `ideas.recent` sees them all.
    memory: int | None = None
    # The size of an ensemble: networks that train on the same batches and average their logits.
    members: int = 1
    # Set by lm: the size of the vocabulary before fine-tuning added speakers.
    first_vocab_size: Annotated[int | None, Kind.OF_THE_START] = None
    # Set by lm: the context of the imported model from which this one descends.
    pretrained_context: Annotated[int | None, Kind.OF_THE_START] = None
    # Set by lm: the JSON that describes a model with `model.arch=transformers`.
    published: str | None = None

    def __post_init__(self) -> None:
        require_choices("model", self)
        require_positive("model", self, *LARGEST, "first_vocab_size", "pretrained_context")
        for name, largest in LARGEST.items():
            require((getattr(self, name) or 0) <= largest, f"model.{name}", getattr(self, name), f"at most {largest:,}")
        require(self.rope_base >= 1, "model.rope_base", self.rope_base, "at least 1")
        for key, rate in ("model.dropout", self.dropout), ("model.attn_dropout", self.attn_dropout):
            require(rate is None or 0 <= rate < 1, key, rate, "at least 0 and below 1")
        has_positions = self.arch != "gpt2" or self.max_length == self.context
        require(has_positions, "model.memory", self.memory, "null for model.arch=gpt2")
        if self.pretrained_context:
            longest = max(self.pretrained_context, self.context)
            known = f"at most {longest:,}, the longest text that the model of train.init_from has learnt to read"
            require(self.max_length <= longest, "model.memory", self.memory, known)
        has_its_json = bool(self.published) == (self.arch == "transformers")
        require(has_its_json, "model.arch", self.arch, "that of the model in train.init_from")
        for name in ("dropout", "attn_dropout", "doc_mask") if self.published else ():
            require(not getattr(self, name), f"model.{name}", getattr(self, name), "off for model.arch=transformers")
        width = f"model.d_model={self.d_model}"
        heads = f"model.n_heads={self.n_heads}"
        require(self.d_model % self.n_heads == 0, "model.n_heads", self.n_heads, f"a divisor of {width}")
        require(self.n_heads % self.kv_heads == 0, "model.n_kv_heads", self.n_kv_heads, f"a divisor of {heads}")
        if self.rotary and self.head_size % 2:
            why = "even: rotary positions turn pairs"
            require(not self.head_dim, "model.head_dim", self.head_dim, why)
            require(False, "model.n_heads", self.n_heads, f"such that the head size ({width} / n_heads) is {why}")

    @property
    def max_length(self) -> int:
        """The most tokens that the model reads at once."""
        return max(self.context, self.memory or 0)

    @property
    def attention_window(self) -> int:
        """A published model needs its first token as an attention sink (Xiao et al. 2024), so nothing slides."""
        return self.max_length if self.pretrained_context or self.published else self.context

    @property
    def head_size(self) -> int:
        return self.head_dim or self.d_model // self.n_heads

    @property
    def kv_heads(self) -> int:
        return self.n_kv_heads or self.n_heads

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        """The rows of the fused projection that make q, then k, then v."""
        return self.n_heads * self.head_size, self.kv_heads * self.head_size, self.kv_heads * self.head_size

    @property
    def rotary(self) -> bool:
        return self.arch in ("llama", "gemma")

    @property
    def ff_width(self) -> int:
        usual = 4 * self.d_model if self.arch == "gpt2" else 64 * math.ceil((8 * self.d_model // 3) / 64)
        return self.d_ff or usual

    @property
    def ff_activation(self) -> str:
        return self.activation or FAMILY_ACTIVATIONS[self.arch]

    @property
    def linear_bias(self) -> bool:
        return self.arch == "gpt2" if self.bias is None else self.bias

    @property
    def attention_dropout(self) -> float:
        if self.attn_dropout is not None:
            return self.attn_dropout
        return self.dropout if self.arch == "gpt2" else 0.0

    def explicit(self) -> "ModelConfig":
        """Return the config with its family's choices written out. None for the heads or norm_eps stays None."""
        return replace(
            self,
            d_ff=self.ff_width,
            activation=self.ff_activation,
            bias=self.linear_bias,
            attn_dropout=self.attention_dropout,
        )
