"""A folder that transformers loads."""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

import safetensors.torch

from lm import __version__
from lm.convert import architectures as stock
from lm.convert.exporting.hf_tokenizer import write_tokenizer
from lm.convert.exporting.remote_code import write_code
from lm.data.tokenizers.base import Tokenizer
from lm.ideas.chosen import Ideas
from lm.inference.chat_roles import ChatRoles
from lm.inference.sampling import Sampling
from lm.model.size import parameter_count
from lm.model.transformer import Transformer

CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
---

# A {family}-family language model with {parameters:,} parameters

Exported by lm {version}. {form}
It reads at most {context:,} tokens, prompt and output together.

```python
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."  # where this file is
tokenizer = AutoTokenizer.from_pretrained(folder{load})
model = AutoModelForCausalLM.from_pretrained(folder{load})
inputs = {inputs}
print(tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True))
```

## Provenance

{provenance}

## Settings

{settings}
"""
PROMPT_EXAMPLE = 'tokenizer("The", return_tensors="pt")'
CHAT_EXAMPLE = """tokenizer.apply_chat_template(
    [{"role": "user", "content": "Hello"}], add_generation_prompt=True, return_tensors="pt"
)"""


def write_hf(
    folder: Path,
    model: Transformer,
    tokenizer: Tokenizer,
    roles: ChatRoles | None,
    provenance: dict[str, Any],
    ideas: Ideas,
) -> str:
    """Return what `from_pretrained` needs after the folder."""
    config = model.config
    write_tokenizer(folder, tokenizer, roles, config.context)
    if obstacle := ", ".join(f"ideas.{name}" for name in ideas.chosen) or stock.obstacle(config):
        settings, weights = write_code(folder, model, ideas), model.state_dict(prefix="model.")
    elif config.arch == "gpt2":
        settings, weights = stock.gpt2_settings(model), stock.gpt2_weights(model)
    elif config.arch == "gemma":
        settings, weights = stock.gemma_settings(model), stock.gemma_weights(model)
    else:
        settings, weights = stock.llama_settings(model), stock.llama_weights(model)

    ids = {"bos_token_id": tokenizer.bos_id} | dict.fromkeys(("eos_token_id", "pad_token_id"), tokenizer.eod_id)
    # No pad token here: Llama would stop training that row of the embedding.
    shared = {"vocab_size": model.vocab_size, "dtype": "float32", **ids, "pad_token_id": None}
    cache = {} if model.additions.cacheable else {"use_cache": False}
    _write_json(folder / "config.json", settings | shared | cache)
    stops = {"eos_token_id": tokenizer.stop_ids}
    _write_json(folder / "generation_config.json", _sampling(config.context) | ids | stops | cache)
    weights = {name: weight.float().contiguous().clone() for name, weight in weights.items()}  # q, k, v share memory
    (folder / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))

    load = ", trust_remote_code=True" if obstacle else ""
    own_code = f"No stock architecture has `{obstacle}`, so the model's code is in this folder."
    speakers = {"roles": tokenizer.roles} | ({"user": roles.asks, "assistant": roles.answers} if roles else {})
    card = CARD.format(
        family=config.arch,
        parameters=parameter_count(model),
        version=__version__,
        form=own_code if obstacle else f"It loads as `{settings['architectures'][0]}`.",
        context=config.context,
        load=load,
        inputs=CHAT_EXAMPLE if tokenizer.roles else PROMPT_EXAMPLE,
        provenance=_code_block(provenance),
        settings=_code_block(asdict(config) | {"vocab_size": model.vocab_size} | speakers),
    )
    (folder / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
    return load


def _sampling(context: int) -> dict[str, Any]:
    defaults = Sampling()
    names = "temperature", "top_k", "top_p", "repetition_penalty"
    length = min(defaults.max_new_tokens, max(1, context // 2))  # transformers has no window rule to go on with
    return {"do_sample": True, "max_new_tokens": length} | {name: getattr(defaults, name) for name in names}


def _code_block(content: object) -> str:
    """Indented and not fenced, so that nothing in it can end the block."""
    return textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
