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
from lm.data.reading.sources import find_source
from lm.errors import UserError
from lm.keys import flatten
from lm.schema import INHERITED_KEYS, Settings, TrainConfig, settings_of

if TYPE_CHECKING:
    from lm.storage.model_folder import StoredModel


LONGEST_CONTEXT = 2048
SMALL_MODELS_RATE = 0.003
ADAPTERS_FACTOR = 10  # they start at zero, and need a higher rate than trained weights do
SAMPLED_PASSAGES = 300
SAMPLED_CHARACTERS = 1000  # of each
LAYOUT_KEYS = *FIELD_KEYS, "template", "pattern", "quotes", "encoding"  # of data.*: these describe the files


def find_start(init_from: str) -> "StoredModel":
    from lm.storage.model_folder import find_model  # it needs torch

    return find_model(init_from)


def inherited_values(init_from: str, with_ideas: bool) -> dict[str, Any]:
    """The keys that default to the values of train.init_from. It passes on its ideas, and never a plug-in."""
    stored = find_start(init_from)
    values = {f"model.{name}": value for name, value in asdict(stored.config).items()}
    if stored.config.attn_dropout == replace(stored.config, attn_dropout=None).attention_dropout:
        values["model.attn_dropout"] = None  # under gpt2, it goes on following model.dropout
    trained_with = _training_settings(stored)
    for key in INHERITED_KEYS:
        if key in trained_with and (trained_with[key] != DEFAULTS[key] or key == "train.batch_size"):
            values[key] = trained_with[key]
    values["model.context"] = min(stored.config.context, LONGEST_CONTEXT)
    # Before lm noted this, only its tokenizer showed that a run descends from a published model.
    is_published = "run" not in stored.provenance or stored.tokenizer_kind in ("published", "byte_bpe")
    if is_published and not stored.config.pretrained_context:
        values |= {"model.pretrained_context": stored.config.context, "model.memory": None}
    values["train.batch_order"] = stored.provenance.get("batch_order", 0) + 1
    if stored.ideas:
        values["model.first_vocab_size"] = stored.config.first_vocab_size or stored.vocab_size
    if with_ideas:
        values |= dotted({name: idea["options"] for name, idea in stored.ideas.items()}, "ideas.")
    return values


def _training_settings(stored: "StoredModel") -> Settings:
    """An earlier lm kept them in the run. Without that, its model still shows the masks and the batch size."""
    provenance = stored.provenance
    if "settings" in provenance:
        return provenance["settings"]
    if "run" not in provenance:  # it was imported
        return {}
    if stored.run:
        return settings_of(stored.run.config())
    settings: Settings = {"loss.ignore_roles": list(stored.speakers.masked)}
    if provenance.get("steps"):
        settings["train.batch_size"] = math.ceil(provenance["tokens"] / provenance["steps"] / stored.config.context)
    return settings


def fitting_layout(data: DataConfig, layout: Settings) -> Settings:
    """`layout` read the model's own files. This is as much of it as can read the new ones, by dotted key."""
    encoding = {name: value for name, value in layout.items() if name == "encoding"}
    fields = {name: value for name, value in layout.items() if name != "encoding"}
    # UTF-8 comes first, since another encoding would garble such a file without an error.
    for candidate in fields, layout, {}, encoding:
        try:
            _try_reading(replace(data, **candidate))
        except UserError as error:
            problem = error
            continue
        if left_out := [f"data.{name}" for name in fields if name not in candidate]:
            note_once(f"This text is read without the {' and '.join(left_out)} of train.init_from: {problem}")
        layout = candidate
        break
    # Where none fits, reading the text will say what is wrong.
    return flatten(layout, "data.")


def _try_reading(data: DataConfig) -> None:
    reader = Reader(find_source("data.path", data.path, data.sha256), data)
    if data.template and not any(FORMATS.get(file.suffix) for file in reader.logs.others):
        raise UserError("it has no fields.")  # a chat export would be read as plain text, phone numbers and all
    text_bytes(data)


def lowered_rate(resolved: Resolved, init_from: str, own_optimizers: list[str]) -> Settings:
    """A built-in optimizer's rate is meant for a new model, so it is lowered as that of optim=finetune is."""
    rate = value_of(resolved, "optim.lr")
    if not isinstance(rate, float) or value_of(resolved, "optim.name") in own_optimizers:
        return {}
    return {"optim.lr": float(f"{rate * _rate_factor(init_from):.2g}")}


def fine_tuning_rate(train: TrainConfig) -> float:
    """AdamW's rate lies on the line through rates chosen by trial at 1 and at 135 million parameters."""
    if not train.init_from:
        raise UserError("optim=finetune is for a trained model. Name one with train.init_from, or use optim=adamw.")
    factor = _rate_factor(train.init_from) * (ADAPTERS_FACTOR if train.lora else 1)
    return float(f"{SMALL_MODELS_RATE * min(1, factor):.0e}")


def _rate_factor(init_from: str) -> float:
    """What a learning rate is multiplied by for that trained model. It is lower the larger the model is."""
    return max(1, parameters_of(find_start(init_from)) / 1e6) ** (-2 / 3)


def parameters_of(stored: "StoredModel") -> int:
    from lm.model.init import parameter_count, weightless_model

    return parameter_count(weightless_model(stored.config, stored.vocab_size))


def bytes_per_token(stored: "StoredModel", data: DataConfig) -> float:
    """Estimate it for that model's tokenizer, from the start of the text. A turn takes two more tokens."""
    passages = Reader(find_source("data.path", data.path, data.sha256), data).passages("Sampling")
    texts = [passage.text[:SAMPLED_CHARACTERS] for passage in islice(passages, SAMPLED_PASSAGES)]
    tokens = sum(len(ids) + 2 for ids in stored.tokenizer().encode_many(texts))
    return len("".join(texts).encode()) / tokens


def has_own_value(init_from: str, name: str, value: Any) -> bool:
    """Whether `tokenizer.NAME=value` only says what that model's tokenizer is."""
    stored = find_start(init_from)
    if (name, value) == ("vocab_size", stored.vocab_size):
        return True
    return stored.run is not None and stored.run.config()["tokenizer"][name] == value
