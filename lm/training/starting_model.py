"""The model that a job starts from: fresh, or with the weights of `train.init_from`."""

from dataclasses import asdict

import numpy as np
import torch

from lm.data.corpus import Corpus
from lm.data.masks import LossMask
from lm.data.tokenizers.base import Tokenizer
from lm.errors import UserError, require
from lm.ideas.apply import let_read
from lm.ideas.chosen import Ideas
from lm.model.hooks import Reader
from lm.model.init import fresh_model, stream_seed
from lm.model.lora import add_adapters
from lm.model.transformer import Transformer
from lm.schema import Config
from lm.storage.model_folder import StoredModel, find_model
from lm.training.job import Job

# A run may change these settings of the model that it starts from.
CHANGEABLE = "dropout", "attn_dropout", "doc_mask", "context", "memory", "first_vocab_size", "pretrained_context"


def starting_model(job: Job, tokenizer: Tokenizer, warm: bool = True) -> Transformer:
    """Build the job's model. Without `warm`, the weights that train are random, for a caller that replaces them."""
    config = job.config
    ideas = job.own_code.ideas
    if config.train.init_from and (warm or config.train.lora or config.train.frozen):
        stored = find_model(config.train.init_from)
        model = stored.build(config.model, tokenizer, ideas)
        if not stored.ideas:
            model.hooks.mixer.silence()
        if config.train.frozen:
            # The optimizer needs a weight. A small one near the output costs least, and its learning rate is 0.
            last_first = reversed([*model.requires_grad_(False).parameters()])
            min(last_first, key=torch.numel).requires_grad_()
        elif config.train.lora:
            add_adapters(model, config.train.lora, stream_seed(config.seed, "lora"), stored.known_tokens(tokenizer))
        for weight in model.parameters():
            if weight.requires_grad:  # The frozen weights stay memory-mapped from their file.
                weight.data = weight.data.clone()
    else:
        model = ideas.applied_to(fresh_model(config.model, tokenizer.vocab_size, tokenizer.eod_id, seed=ideas.seed))
    model.additions.cacheable = job.model_facts.cacheable
    return model


def inherits_ideas(config: Config) -> bool:
    return bool(config.train.init_from and find_model(config.train.init_from).ideas)


def read_training_text(readers: list[Reader], config: Config, corpus: Corpus) -> None:
    if readers:
        trained = trained_among(corpus.train, corpus.train_marked, config, corpus)
        tokens = torch.from_numpy(corpus.train.astype(np.int64))
        let_read(readers, tokens, torch.from_numpy(trained).float(), stream_seed(config.seed, "text"))


def trained_among(tokens: np.ndarray, marked: np.ndarray, config: Config, corpus: Corpus) -> np.ndarray:
    """Tell for each token whether training would use it as a target."""
    roles = corpus.own_roles(config.loss.ignore_roles)
    return ~LossMask(tokens, corpus.tokenizer, config.loss.ignore_symbols, roles, marked).covers(np.arange(len(tokens)))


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
        if theirs and theirs.get(name) != ours.get(name):  # A model without ideas can take new ones.
            raise UserError(
                f"ideas.{name} is not as it was when the weights of train.init_from were trained. Leave out ideas.*, "
                "which come from that model, and name the plug-ins that it used in plugins=."
            )
