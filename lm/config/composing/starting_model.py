"""What `train.init_from` passes on to a config, and how it changes lm's defaults."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from lm.config.keys import DEFAULTS, dotted, literal
from lm.config.precedence import Rank, Source, Winners, is_given, settings_from
from lm.errors import UserError
from lm.schema import Config

if TYPE_CHECKING:
    from lm.storage.model_folder import StoredModel

LONGEST_CONTEXT = 2048
SMALL_MODELS_RATE = 0.003


def _find(init_from: str) -> "StoredModel":
    from lm.storage.model_folder import find_model  # it needs torch

    return find_model(init_from)


def starting_model(init_from: str, with_ideas: bool) -> dict[str, Any]:
    """The keys that default to the values of train.init_from. It passes on its ideas, and never a plug-in."""
    stored = _find(init_from)
    # A published model has usually never met dropout, and the presets' would undo what it has learnt.
    left_out = () if stored.tokenizer_kind == "published" else ("dropout", "attn_dropout")
    values = {f"model.{name}": value for name, value in asdict(stored.config).items() if name not in left_out}
    values["model.context"] = min(stored.config.context, LONGEST_CONTEXT)
    values["train.batch_order"] = stored.provenance.get("batch_order", 0) + 1
    if stored.ideas:
        values["model.first_vocab_size"] = stored.config.first_vocab_size or stored.vocab_size
    ideas = {name: literal(idea["options"]) for name, idea in stored.ideas.items()}
    return values | (dotted(ideas, "ideas.") if with_ideas and ideas else {})


def with_fine_tuning_optimizer(winners: Winners, init_from: str, option: dict[str, Any] | None) -> Winners:
    """`option` is optim=finetune, unless the user has chosen another. That one's rate shrinks as finetune's does."""
    if option is None:
        rate = winners["optim.lr"].value if "optim.lr" in winners else DEFAULTS["optim.lr"]
        is_for_a_new_model = not is_given(winners, "optim.lr") and isinstance(rate, float)
        option = {"optim.lr": float(f"{rate * _rate_factor(init_from):.2g}")} if is_for_a_new_model else {}
    source = Source("the defaults for train.init_from", Rank.CHOSEN_OPTION, is_default=True)
    return winners | {new.key: new for new in settings_from(option, source) if not is_given(winners, new.key)}


def fine_tuning_rate(init_from: str | None) -> float:
    """AdamW's, on the line through rates chosen by trial at 1 and at 135 million parameters."""
    if not init_from:
        raise UserError("optim=finetune is for a trained model. Name one with train.init_from, or use optim=adamw.")
    return float(f"{SMALL_MODELS_RATE * _rate_factor(init_from):.0e}")


def _rate_factor(init_from: str) -> float:
    from lm.model.init import weightless_model
    from lm.model.size import parameter_count

    stored = _find(init_from)
    millions = parameter_count(weightless_model(stored.config, stored.vocab_size)) / 1e6
    return max(1, millions) ** (-2 / 3)


def require_text(config: Config, winners: Winners) -> None:
    is_named = "data.path" in winners and winners["data.path"].source.rank != Rank.DEFAULT_OPTION
    if config.train.init_from and not is_named:
        raise UserError(
            "train.init_from does not bring its own text. Set data.path, or data=sotu for the built-in speeches."
        )


def has_own_value(init_from: str, name: str, value: Any) -> bool:
    """Whether `tokenizer.NAME=value` only says what that model's tokenizer is."""
    stored = _find(init_from)
    if (name, value) == ("vocab_size", stored.vocab_size):
        return True
    return stored.run is not None and stored.run.config()["tokenizer"][name] == value
