"""The model that a job starts from: fresh, or with the weights of `train.init_from`."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor

from lm.data.corpus import Corpus
from lm.data.masks import LossMask
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError, require
from lm.ideas.apply import let_read
from lm.ideas.chosen import Ideas
from lm.model.hooks import Reader
from lm.model.init import fresh_model, stream_seed
from lm.model.transformer import Transformer
from lm.schema import Config
from lm.storage.model_folder import StoredModel, find_model
from lm.training.job import Job

CHANGEABLE = "dropout", "attn_dropout", "doc_mask", "context", "memory", "first_vocab_size"


def starting_model(job: Job, tokenizer: Tokenizer, warm: bool = True) -> Transformer:
    """Ideas that are new to a stored model edit its trained weights, as they would edit fresh ones."""
    config = job.config
    ideas = job.own_code.ideas
    stored = find_model(config.train.init_from) if warm and config.train.init_from else None
    model = fresh_model(config.model, tokenizer.vocab_size, tokenizer.eod_id, seed=ideas.seed)
    if stored and not stored.ideas:
        _take_weights(model, stored, tokenizer)
    ideas.applied_to(model)
    model.additions.cacheable = job.model_facts.cacheable
    if stored and stored.ideas:
        _take_weights(model, stored, tokenizer)
    return model


def inherits_ideas(config: Config) -> bool:
    return bool(config.train.init_from and find_model(config.train.init_from).ideas)


def read_training_text(readers: list[Reader], config: Config, corpus: Corpus) -> None:
    if readers:
        trained = trained_among(corpus.train, corpus.train_marked, config, corpus)
        tokens = torch.from_numpy(corpus.train.astype(np.int64))
        let_read(readers, tokens, torch.from_numpy(trained).float(), stream_seed(config.seed, "text"))


def trained_among(tokens: np.ndarray, marked: np.ndarray, config: Config, corpus: Corpus) -> np.ndarray:
    roles = corpus.own_roles(config.loss.ignore_roles)
    return ~LossMask(tokens, corpus.tokenizer, config.loss.ignore_symbols, roles, marked).covers(np.arange(len(tokens)))


def _take_weights(model: Transformer, stored: StoredModel, tokenizer: Tokenizer) -> None:
    with stored.reading_weights() as weights:
        for name, part in model.named_modules():
            if isinstance(part, Transformer) and part.positions:
                key = f"{name}.positions.weight".lstrip(".")
                weights[key] = weights[key][: model.config.context]
        if tokenizer.vocab_size > stored.vocab_size:
            for name, fresh in model.state_dict().items():
                if name in weights.keys() - model.additions.empty_buffers and weights[name].shape != fresh.shape:
                    weights[name] = _with_new_tokens(name, weights[name], fresh.shape, tokenizer, stored.vocab_size)
        model.load_state_dict(weights)
    stored.require_finite(model)


def _with_new_tokens(name: str, table: Tensor, shape: torch.Size, tokenizer: Tokenizer, known: int) -> Tensor:
    """A role starts as the average token, which disturbs the model least, and a turn ends as a document does."""
    if (len(table), shape) != (known, (tokenizer.vocab_size, *table.shape[1:])):
        raise UserError(
            f"{name} of train.init_from depends on the vocabulary's size without having one row for each token, "
            "so it cannot take new speakers. In its idea, size it by `model.config.first_vocab_size or "
            "model.vocab_size`. Or set tokenizer.add_roles=false, which spells their names out."
        )
    new_ids = range(known, tokenizer.vocab_size)
    rows = [table[tokenizer.eod_id] if id == tokenizer.end_of_turn_id else table.mean(0) for id in new_ids]
    return torch.cat([table, torch.stack(rows)])


def check_start(config: Config, ideas: Ideas, stored: StoredModel) -> None:
    """Refuse a shape or ideas that do not fit the stored weights."""
    for name, value in asdict(config.model.explicit()).items():
        if name not in CHANGEABLE and value != getattr(stored.config, name):
            raise UserError(
                f"model.{name}={value} does not fit the weights of train.init_from, which have "
                f"{getattr(stored.config, name)}. Leave out model= and model.{name}: they come from that model."
            )
    if not stored.config.rotary:
        learnt = f"at most {stored.config.context}, the positions that train.init_from has learnt"
        require(config.model.context <= stored.config.context, "model.context", config.model.context, learnt)
    theirs = {name: (idea["built_in"], idea["options"]) for name, idea in stored.ideas.items()}
    ours = {name: (choice.definition.built_in, choice.options) for name, choice in ideas.chosen.items()}
    for name in sorted(theirs | ours):
        if theirs and theirs.get(name) != ours.get(name):  # a plain model can take new ideas
            raise UserError(
                f"ideas.{name} is not as it was when the weights of train.init_from were trained. Leave out ideas.*, "
                "which come from that model, and name the plug-ins that it used in plugins=."
            )
