"""`lm export`: from a run or a model folder to another program's format."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from lm.convert.exporting.gguf_model import GGUF_FILE, write_gguf
from lm.convert.exporting.hf_model import write_hf
from lm.convert.exporting.modelfile import ollama_note
from lm.convert.output import new_folder
from lm.errors import UserError, require_choice
from lm.inference.chat_roles import choose_roles
from lm.runs.model_folder import find_model


def export(run: str | Path, to: str, out: Path, plugins: Sequence[str] = (), speakers: Sequence[str] = ()) -> str:
    """Write the folder `out`, and return a note on how to use it. `speakers` are who asks and who answers."""
    require_choice("--to", to, ("hf", "gguf"))
    stored = find_model(run)
    if to == "gguf" and stored.ideas:
        keys = ", ".join(f"ideas.{name}" for name in stored.ideas)
        raise UserError(f"llama.cpp has no architecture that computes this model's {keys}. Export it with --to hf.")
    ideas = stored.find_ideas(plugins)
    with new_folder(out) as draft:
        model, tokenizer = stored.load(ideas=ideas)
        roles = choose_roles(tokenizer, stored.cast, *speakers) if tokenizer.roles or speakers else None
        if to == "hf":
            load = write_hf(draft, model, tokenizer, roles, stored.provenance, ideas)
            notes = [f"Wrote {out}. In Python: transformers.AutoModelForCausalLM.from_pretrained({str(out)!r}{load})"]
        else:
            write_gguf(draft, model, tokenizer, roles)
            mode = "--jinja" if roles else '--prompt "The"'
            notes = [f"Wrote {out}. Try: llama-completion --model {shlex.quote(str(out / GGUF_FILE))} {mode}"]
            if note := ollama_note(model.config, tokenizer):
                notes.append(note)
    if roles:
        notes.append(f"{roles.describe()} To change that, export with --roles YOU MODEL.")
    return "\n".join(notes)
