"""What `train.init_from` passes on to a config, and how it changes lm's defaults."""

import math
from dataclasses import asdict, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

from lm.config.settings import DEFAULTS, Resolved, dotted, value_of
from lm.console import note_once
from lm.data.config import FIELD_KEYS, DataConfig
from lm.data.corpus import text_bytes
from lm.data.reading.formats import FORMATS
from lm.data.reading.reader import Reader
from lm.errors import UserError
from lm.keys import flatten
from lm.schema import INHERITED_KEYS, Config, Settings, TrainConfig, settings_of

if TYPE_CHECKING:
    from lm.storage.model_folder import StoredModel


LONGEST_CONTEXT = 2048
SMALL_MODELS_RATE = 0.003
ADAPTERS_FACTOR = 10  # LoRA adapters start at zero, so they need a higher learning rate than trained weights.
SAMPLED_PASSAGES = 300
SAMPLED_CHARACTERS = 1000  # This many are taken from each passage.
LAYOUT_KEYS = *FIELD_KEYS, "template", "pattern", "quotes", "encoding"  # These data.* keys say how to read a file.


def find_start(init_from: str) -> "StoredModel":
    from lm.storage.model_folder import find_model  # It imports torch, which is slow.

    return find_model(init_from)


def inherited_values(init_from: str, with_ideas: bool) -> dict[str, Any]:
    """Return the defaults that a run takes from train.init_from. They include its ideas, but never a plug-in."""
    stored = find_start(init_from)
    values = {f"model.{name}": value for name, value in asdict(stored.config).items()}
    if stored.config.attn_dropout == replace(stored.config, attn_dropout=None).attention_dropout:
        values["model.attn_dropout"] = None  # In the gpt2 family, it then still follows model.dropout.
    provenance = stored.provenance
    trained_with = provenance.get("settings", {})
    # An earlier lm kept these settings only in the run. Without that, the model still shows its masks and batch size.
    if "run" in provenance and not trained_with:
        masks = {"loss.ignore_roles": list(stored.speakers.masked)}
        trained_with = settings_of(stored.run.config()) if stored.run else masks
        if steps := provenance.get("steps"):
            trained_with.setdefault("train.batch_size", math.ceil(provenance["tokens"] / steps / stored.config.context))
    for key in INHERITED_KEYS:
        if key in trained_with and (trained_with[key] != DEFAULTS[key] or key == "train.batch_size"):
            values[key] = trained_with[key]
    values["model.context"] = min(stored.config.context, LONGEST_CONTEXT)
    # An earlier lm did not record that a run descends from a published model, but its tokenizer shows it.
    is_published = "run" not in provenance or stored.tokenizer_kind in ("published", "byte_bpe")
    if is_published and not stored.config.pretrained_context:
        values |= {"model.pretrained_context": stored.config.context, "model.memory": None}
    values["train.batch_order"] = provenance.get("batch_order", 0) + 1
    if stored.ideas:
        values["model.first_vocab_size"] = stored.config.first_vocab_size or stored.vocab_size
    if with_ideas:
        values |= dotted({name: idea["options"] for name, idea in stored.ideas.items()}, "ideas.")
    return values


def fitting_layout(data: DataConfig, layout: Settings) -> Settings:
    """`layout` is how the model's own files were read. Return as much of it as can read the new files."""
    encoding = {name: value for name, value in layout.items() if name == "encoding"}
    fields = {name: value for name, value in layout.items() if name != "encoding"}
    # UTF-8 comes first, since another encoding would garble such a file without an error.
    for candidate in fields, layout, {}, encoding:
        try:
            tried = replace(data, **candidate)
            reader = Reader.of(tried)
            if tried.template and not any(FORMATS.get(file.suffix) for file in reader.logs.others):
                raise UserError("it has no fields.")  # A chat export would be read as plain text, with phone numbers.
            text_bytes(tried)
        except UserError as error:
            problem = error
            continue
        if left_out := [f"data.{name}" for name in fields if name not in candidate]:
            note_once(f"This text is read without the {' and '.join(left_out)} of train.init_from: {problem}")
        layout = candidate
        break
    # If none of them fits, the error comes later, when the text is read.
    return flatten(layout, "data.")


def lowered_rate(resolved: Resolved, init_from: str, own_optimizers: list[str]) -> Settings:
    """A built-in optimizer's learning rate is meant for a new model, so it is lowered as for optim=finetune."""
    rate = value_of(resolved, "optim.lr")
    if not isinstance(rate, float) or value_of(resolved, "optim.name") in own_optimizers:
        return {}
    return {"optim.lr": float(f"{rate * _rate_factor(init_from):.2g}")}


def fine_tuning_rate(train: TrainConfig) -> float:
    """AdamW's learning rate follows a power law through the rates that did best at 1 and 135 million parameters."""
    if not train.init_from:
        raise UserError("optim=finetune is for a trained model. Name one with train.init_from, or use optim=adamw.")
    factor = _rate_factor(train.init_from) * (ADAPTERS_FACTOR if train.lora else 1)
    return float(f"{SMALL_MODELS_RATE * min(1, factor):.0e}")


def _rate_factor(init_from: str) -> float:
    """Return the factor by which a learning rate is lowered for that model. A larger model gets a lower rate."""
    return max(1, parameters_of(find_start(init_from)) / 1e6) ** (-2 / 3)


def parameters_of(stored: "StoredModel") -> int:
    from lm.model.init import parameter_count, weightless_model

    return parameter_count(weightless_model(stored.config, stored.vocab_size))


def bytes_per_token(stored: "StoredModel", data: DataConfig) -> float:
    """Estimate it for that model's tokenizer, from the start of the text. Each turn has two control tokens."""
    passages = Reader.of(data).passages("Sampling")
    texts = [passage.text[:SAMPLED_CHARACTERS] for passage in islice(passages, SAMPLED_PASSAGES)]
    tokens = sum(len(ids) + 2 for ids in stored.tokenizer().encode_many(texts))
    return len("".join(texts).encode()) / tokens


def describes_the_tokenizer(config: Config, name: str) -> bool:
    """Whether `tokenizer.NAME` is null, or has the value that is true of train.init_from's tokenizer anyway."""
    value = getattr(config.tokenizer, name)
    if value is None or not config.train.init_from:
        return value is None
    stored = find_start(config.train.init_from)
    if (name, value) == ("vocab_size", stored.vocab_size):
        return True
    return stored.run is not None and stored.run.config()["tokenizer"][name] == value
