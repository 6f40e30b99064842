"""`train.init_from`: starting from another model's weights."""

from dataclasses import asdict

from lm.config.schema import Config
from lm.errors import UserError, require
from lm.model.config import ModelConfig
from lm.model.init import model_with
from lm.model.transformer import Transformer
from lm.runs.model_folder import find_model

CHANGEABLE = "dropout", "attn_dropout", "doc_mask", "context"


def warm_model(config: Config) -> Transformer:
    source, tokenizer = find_model(str(config.train.init_from)).load()
    weights = source.state_dict()
    if source.positions:
        weights["positions.weight"] = weights["positions.weight"][: config.model.context].clone()
    return model_with(weights, config.model, tokenizer.vocab_size, tokenizer.eod_id)


def check_fit(wanted: ModelConfig, stored: ModelConfig) -> None:
    for name, value in asdict(wanted.explicit()).items():
        if name not in CHANGEABLE and value != getattr(stored, name):
            raise UserError(
                f"model.{name}={value} does not fit the weights of train.init_from, which have "
                f"{getattr(stored, name)}. Leave out model= and model.{name}: they come from that model."
            )
    learnt = f"at most {stored.context}, the positions that train.init_from has learnt"
    require(stored.rotary or wanted.context <= stored.context, "model.context", wanted.context, learnt)
