"""`lm export`: from a run or a model folder to another program's format."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from lm.convert.output import new_folder
from lm.convert.to_gguf import GGUF_FILE, write_gguf
from lm.convert.to_hf import write_hf
from lm.errors import UserError, require_choice
from lm.runs.model_folder import find_model


def export(run: str | Path, to: str, out: Path, plugins: Sequence[str] = ()) -> str:
    """Write the folder `out`, and return a note on how to use it."""
    require_choice("--to", to, ("hf", "gguf"))
    stored = find_model(run)
    if to == "gguf" and stored.ideas:
        keys = ", ".join(f"ideas.{name}" for name in stored.ideas)
        raise UserError(f"llama.cpp has no architecture that computes this model's {keys}. Export it with --to hf.")
    ideas = stored.find_ideas(plugins)
    with new_folder(out) as draft:
        model, tokenizer = stored.load(ideas=ideas)
        if to == "hf":
            load = write_hf(draft, model, tokenizer, stored.provenance, ideas)
            return f"Wrote {out}. In Python: transformers.AutoModelForCausalLM.from_pretrained({str(out)!r}{load})"
        write_gguf(draft, model, tokenizer)
        mode = "--jinja" if tokenizer.roles else '--prompt "The"'
        return f"Wrote {out}. Try: llama-completion --model {shlex.quote(str(out / GGUF_FILE))} {mode}"
