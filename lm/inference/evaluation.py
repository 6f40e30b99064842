"""Scoring a stored model on a text: one that is given, or that of its own run."""

from dataclasses import dataclass

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.corpus import Corpus, encode_for_scoring
from lm.data.masks import trained_in_validation, trained_tokens
from lm.data.speakers import name_among
from lm.errors import UserError, require
from lm.inference.language_model import LanguageModel
from lm.inference.scoring import Score, losses_by_token, windows
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model
from lm.storage.records import Damaged
from lm.storage.texts import corpus_of


@dataclass(frozen=True)
class Evaluation:
    """A model's score on a text, read in windows that start every `stride` tokens."""

    whole: Score
    trained: Score | None  # without the masked tokens, if there are any
    stride: int


def evaluate(
    model: LanguageModel, path: str, data: DataConfig | None, ignore_roles: list[str] | None, stride: int | None
) -> Evaluation:
    """`path` is the model's. The masks are those of its training, unless roles are named."""
    context = model.model.config.reach
    require(stride is None or 0 < stride <= context, "--stride", stride, f"from 1 to {context}")
    loss = run.config().get("loss", {}) if (run := _own_run(path)) else {}
    symbols = loss.get("ignore_symbols", [])
    roles = ignore_roles or loss.get("ignore_roles", list(model.cast.masked))
    if data:
        tokens, size, marked = encode_for_scoring(data, model.tokenizer)
        roles = [name_among(role, model.tokenizer.roles) for role in roles]
        trained = trained_tokens(tokens, model.tokenizer, symbols, roles, marked)
    else:
        corpus = own_corpus(model, path)
        tokens, size = corpus.val, corpus.val_bytes
        trained = trained_in_validation(corpus, symbols, roles)
    if ignore_roles and not trained:
        raise UserError(f"--ignore-roles {' '.join(ignore_roles)} leaves no text to score. Name fewer roles.")
    parts = windows(len(tokens), context, stride)
    with progress("Scoring", len(tokens) - 1) as update:
        nats = losses_by_token(model.model, tokens, parts, on_progress=update)
    whole = Score(float(nats.sum()), len(tokens) - 1, size)
    if not trained or trained.count >= whole.tokens:
        return Evaluation(whole, None, stride or context)
    return Evaluation(whole, Score(float(nats[trained.flags].sum()), trained.count, trained.bytes), stride or context)


def own_corpus(model: LanguageModel, path: str) -> Corpus:
    if not (run := _own_run(path)):
        raise UserError(f"{path} is a model without its run, so its text is not known. Name the text with --data.")
    try:
        corpus = corpus_of(run, model.tokenizer)
    except Damaged:
        raise
    except UserError as error:  # its advice is about training
        reason = str(error).split(". ")[0].removeprefix("data.path=").rstrip(".")
        raise UserError(f"The text of {path} cannot be read now, so name it with --data. {reason}.") from error
    if corpus.fingerprint != run.manifest().data_fingerprint:
        raise UserError(f"The text has changed since {path} was trained on it. Name the text to use with --data.")
    return corpus


def _own_run(path: str) -> RunFolder | None:
    folder = RunFolder(find_model(path).weights.absolute().parents[1])
    return folder if folder.exists() or folder.checkpoint("last").is_file() else None  # the latter names what is lost
