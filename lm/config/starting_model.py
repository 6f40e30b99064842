"""What `train.init_from` passes on to a config, and the defaults that seldom suit it."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from lm.config.escaping import literal
from lm.config.keys import dotted
from lm.config.precedence import Rank, Winners
from lm.config.schema import OPTIMIZERS, Config
from lm.errors import UserError

LONG_CONTEXT = 2048


def starting_model(init_from: str, with_ideas: bool) -> dict[str, Any]:
    """The keys that default to the values of train.init_from. It passes on its ideas, and never a plug-in."""
    from lm.runs.model_folder import find_model

    stored = find_model(init_from)
    # A published model has usually never met dropout, and the presets' would undo what it has learnt.
    left_out = () if stored.tokenizer_kind == "published" else ("dropout", "attn_dropout")
    values = {f"model.{name}": value for name, value in asdict(stored.config).items() if name not in left_out}
    ideas = {name: literal(idea["options"]) for name, idea in stored.ideas.items()}
    return values | (dotted(ideas, "ideas.") if with_ideas and ideas else {})


def fine_tuning_rate(init_from: str | None) -> float:
    """AdamW's, on the line through rates chosen by trial at 1 and at 135 million parameters."""
    from lm.model.init import weightless_model
    from lm.model.size import parameter_count
    from lm.runs.model_folder import find_model

    if not init_from:
        raise UserError("optim=finetune is for a trained model. Name one with train.init_from, or use optim=adamw.")
    stored = find_model(init_from)
    millions = parameter_count(weightless_model(stored.config, stored.vocab_size)) / 1e6
    return float(f"{0.003 * max(1, millions) ** (-2 / 3):.0e}")


def fine_tuning_warnings(config: Config, winners: Winners, auto_rate: bool) -> Iterator[str]:
    if not config.train.init_from or config.run.resume or config.run.extend:
        return
    from lm.runs.model_folder import find_model

    sources = {key: setting.source for key, setting in winners.items()}
    from_scratch = ("model=", *(f"optim={name}" for name in OPTIMIZERS))
    if not auto_rate and ("optim.lr" not in sources or sources["optim.lr"].name.startswith(from_scratch)):
        yield (
            f"optim.lr={config.optim.lr:g} is meant for training from scratch, and can wipe out what the model of "
            "train.init_from has learnt. Add optim=finetune, or set optim.lr."
        )
    if config.data.path is None and ("data.path" not in sources or sources["data.path"].rank == Rank.DEFAULT_OPTION):
        yield (
            "No text is named, so this fine-tunes on the State of the Union speeches: train.init_from does not bring "
            "its own text. Set data.path, or data=sotu if you mean them."
        )
    size = find_model(config.train.init_from).vocab_size
    for name in "vocab_size", "type", "path":
        source, value = sources.get(f"tokenizer.{name}"), getattr(config.tokenizer, name)
        if source and not (source.is_option or source.complete) and value not in (None, size):
            yield (
                f"tokenizer.{name}={value}{source.where} does nothing: the model of train.init_from keeps its own "
                f"tokenizer, of {size:,} tokens. Leave the key out, or train from scratch."
            )
    if config.model.context > LONG_CONTEXT and sources["model.context"].rank == Rank.STARTING_MODEL:
        yield (
            f"model.context={config.model.context} comes from train.init_from, so each step has "
            f"{config.tokens_per_step:,} tokens, which takes much time and memory. Set model.context to about the "
            "length of your longest text, such as 512."
        )
