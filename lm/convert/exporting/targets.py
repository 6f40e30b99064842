"""The formats that `lm export` writes. A new one is a module with `write(export)`, and a row in TARGETS."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lm.errors import UserError, require_choice
from lm.files import new_folder

if TYPE_CHECKING:  # `lm --help` reads TARGETS, and must not wait for torch
    from lm.data.tokenizers.base import Tokenizer
    from lm.ideas.chosen import Ideas
    from lm.inference.chat_roles import ChatRoles
    from lm.model.transformer import Transformer


class Target(NamedTuple):
    """A format that a model can be exported to."""

    module: str  # beside this one; its `write` returns lines on how to use the result
    program: str  # that reads it
    runs_ideas: bool


TARGETS = {
    "hf": Target("hf_model", "transformers", runs_ideas=True),
    "gguf": Target("gguf_model", "llama.cpp", runs_ideas=False),
}


class Export(NamedTuple):
    """What a target is given to write."""

    draft: Path  # the folder to write in
    out: Path  # where its files end up
    model: "Transformer"
    tokenizer: "Tokenizer"
    roles: "ChatRoles | None"
    ideas: "Ideas"
    provenance: dict[str, Any]


def export(run: str | Path, to: str, out: Path, plugins: Sequence[str] = (), speakers: Sequence[str] = ()) -> str:
    """Write the folder `out`, and return a note on how to use it. `speakers` are who asks and who answers."""
    from lm.inference.chat_roles import choose_roles
    from lm.storage.model_folder import find_model

    require_choice("--to", to, TARGETS)
    target = TARGETS[to]
    stored = find_model(run)
    if stored.ideas and not target.runs_ideas:
        keys = ", ".join(f"ideas.{name}" for name in stored.ideas)
        raise UserError(
            f"{target.program} has no architecture that computes this model's {keys}. Export it with --to hf."
        )
    ideas = stored.find_ideas(plugins)
    write = importlib.import_module(f"{__package__}.{target.module}").write
    with new_folder(out) as draft:
        model, tokenizer = stored.load(ideas=ideas)
        if model.config.attention_window == model.max_length:  # to other programs, all of that is its context
            model.config = replace(model.config, context=model.max_length, memory=None)
        roles = choose_roles(tokenizer, stored.speakers, *speakers) if tokenizer.roles or speakers else None
        notes = write(Export(draft, out, model, tokenizer, roles, ideas, stored.provenance))
    if roles:
        notes.append(f"{roles.describe()} To change that, export with --roles YOU MODEL.")
    if tokenizer.reads_mentions:
        notes.append(f"It writes ⓵, ⓶ and so on for names. For {target.program}, train with data.mentions=false.")
    return "\n".join(notes)
