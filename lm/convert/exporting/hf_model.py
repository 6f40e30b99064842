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
from lm.convert.exporting.targets import Export
from lm.inference.sampling import Sampling
from lm.model.size import parameter_count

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


def write(export: Export) -> list[str]:
    model = export.model
    tokenizer = export.tokenizer
    write_tokenizer(export.draft, tokenizer, export.roles, model.max_length)
    if obstacle := ", ".join(f"ideas.{name}" for name in export.ideas.chosen) or stock.obstacle(model.config):
        settings = write_code(export.draft, model, export.ideas)
        weights = model.state_dict(prefix="model.")
        form = f"No stock architecture has `{obstacle}`, so the model's code is in this folder."
    else:
        settings, weights = stock.FAMILIES[model.config.arch](model)
        form = f"It loads as `{settings['architectures'][0]}`."

    ids = {"bos_token_id": tokenizer.bos_id, "eos_token_id": tokenizer.eod_id, "pad_token_id": tokenizer.eod_id}
    # No pad token here: Llama would stop training that row of the embedding.
    shared = {"vocab_size": model.vocab_size, "dtype": "float32", **ids, "pad_token_id": None}
    cache = {} if model.cacheable else {"use_cache": False}
    _write_json(export.draft / "config.json", settings | shared | cache)
    generation = {name: getattr(Sampling, name) for name in ("temperature", "top_k", "top_p", "repetition_penalty")}
    # transformers has no window rule to go on with.
    generation["max_new_tokens"] = min(Sampling.max_new_tokens, max(1, model.max_length // 2))
    generation |= ids | {"do_sample": True, "eos_token_id": tokenizer.stop_ids}
    if tokenizer.placeholder_ids:
        generation["suppress_tokens"] = tokenizer.placeholder_ids
    _write_json(export.draft / "generation_config.json", generation | cache)
    weights = {name: weight.contiguous().clone() for name, weight in weights.items()}  # q, k, v share memory
    (export.draft / "model.safetensors").write_bytes(safetensors.torch.save(weights, {"format": "pt"}))

    load = ", trust_remote_code=True" if obstacle else ""
    (export.draft / "README.md").write_text(_card(export, form, load), encoding="utf-8", errors="backslashreplace")
    usage = f"transformers.AutoModelForCausalLM.from_pretrained({str(export.out)!r}{load})"
    return [f"Wrote {export.out}. In Python: {usage}"]


def _card(export: Export, form: str, load: str) -> str:
    config = export.model.config
    settings = asdict(config) | {"vocab_size": export.model.vocab_size, "roles": export.tokenizer.roles}
    if export.roles:
        settings |= {"user": export.roles.asks, "assistant": export.roles.answers}
    return CARD.format(
        family=config.arch,
        parameters=parameter_count(export.model),
        version=__version__,
        form=form,
        context=export.model.max_length,
        load=load,
        inputs=CHAT_EXAMPLE if export.tokenizer.roles else PROMPT_EXAMPLE,
        provenance=_code_block(export.provenance),
        settings=_code_block(settings),
    )


def _code_block(content: object) -> str:
    """Indented and not fenced, so that nothing in it can end the block."""
    return textwrap.indent(json.dumps(content, indent=2, ensure_ascii=False), "    ")


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
