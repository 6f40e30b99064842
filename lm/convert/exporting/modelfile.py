"""A Modelfile for Ollama, which no version that would garble the model accepts."""

from collections.abc import Sequence
from pathlib import Path

from lm.convert.exporting.chat_template import ollama_template
from lm.convert.exporting.gguf_tokenizer import splits_as_qwen
from lm.data.tokenizers.base import Tokenizer
from lm.inference.chat_roles import ChatRoles
from lm.inference.sampling import Sampling
from lm.model.config import ModelConfig

# Ollama stores REQUIRES and never checks it, but it does refuse a parameter that it does not know. This one came with
# 0.30.0, and does nothing without a draft model.
ONLY_FROM_0_30 = [
    "REQUIRES 0.30.0",
    "# Earlier versions garble this model. They do not know the next parameter, and so stop here. Upgrade Ollama.",
    "PARAMETER draft_num_predict 0",
]


def write_modelfile(
    gguf_file: Path, config: ModelConfig, tokenizer: Tokenizer, roles: ChatRoles | None, names: Sequence[str]
) -> None:
    """`names` spells each token."""
    if _gets_gemmas_prompt(config):
        return
    sampling = Sampling()
    parameters = {
        "num_ctx": config.context,
        "num_predict": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "repeat_penalty": sampling.repetition_penalty,
    }
    template = ollama_template(tokenizer, roles, names) if roles else "{{ .Prompt }}"
    lines = [f"FROM ./{gguf_file.name}", f'TEMPLATE """{template}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    if _needs_0_30(config, tokenizer):
        lines += ONLY_FROM_0_30
    gguf_file.with_name("Modelfile").write_text("\n".join(lines) + "\n", encoding="utf-8")


def ollama_note(config: ModelConfig, tokenizer: Tokenizer) -> str | None:
    if _gets_gemmas_prompt(config):
        return "There is no Modelfile, since Ollama cannot run lm's gemma family."
    if _needs_0_30(config, tokenizer):
        return "The Modelfile needs Ollama 0.30 or later. Earlier versions refuse it with 'unknown parameter'."
    return None


def _gets_gemmas_prompt(config: ModelConfig) -> bool:
    """Ollama writes the published Gemma's chat format for every model of that architecture, whatever its TEMPLATE."""
    return config.arch == "gemma"


def _needs_0_30(config: ModelConfig, tokenizer: Tokenizer) -> bool:
    """Earlier versions run Qwen3's architecture on an engine of their own, which assumes Qwen3's tokenizer."""
    return config.qk_norm and not splits_as_qwen(tokenizer)
