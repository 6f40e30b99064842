"""`lm export`. Each format is a module beside this one, whose `write(export)` returns lines on how to use it."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError
from lm.files import new_folder
from lm.ideas.chosen import Ideas
from lm.inference.chat_roles import ChatRoles, choose_roles
from lm.model.transformer import Transformer
from lm.storage.model_folder import find_model


class Export(NamedTuple):
    """What a target is given to write."""

    draft: Path  # the folder to write in
    out: Path  # where its files end up
    model: Transformer
    tokenizer: Tokenizer
    roles: ChatRoles | None
    ideas: Ideas
    provenance: dict[str, Any]


def export(run: str | Path, to: str, out: Path, plugins: Sequence[str] = (), speakers: Sequence[str] = ()) -> str:
    """Write the folder `out`, and return a note on how to use it. `speakers` are who asks and who answers."""
    stored = find_model(run)
    if stored.ideas and to == "gguf":
        keys = ", ".join(f"ideas.{name}" for name in stored.ideas)
        raise UserError(
            f"llama.cpp has no architecture that computes this model's {keys}. Export it with --to hf. For llama.cpp "
            "or Ollama, train a model without ideas, such as model=tiny. model=auto and model=swift always add some."
        )
    ideas = stored.find_ideas(plugins)
    write = importlib.import_module(f"{__package__}.{to}_model").write
    with new_folder(out) as draft:
        model, tokenizer = stored.load(ideas=ideas)
        if model.config.attention_window == model.max_length:  # to other programs, all of that is its context
            model.config = replace(model.config, context=model.max_length, memory=None)
        roles = choose_roles(tokenizer, stored.speakers, *speakers) if tokenizer.roles or speakers else None
        notes = write(Export(draft, out, model, tokenizer, roles, ideas, stored.provenance))
    if roles:
        notes.append(f"{roles.describe()} To change that, export with --roles YOU MODEL.")
    if tokenizer.reads_mentions:
        notes.append(
            "The exported model cannot address anyone by name. For that, use lm serve, which knows who has spoken."
        )
    if "counts" in stored.ideas:
        notes.append("The model holds phrases of its text. Run lm eval RUN --memorization, before you share it.")
    return "\n".join(notes)
