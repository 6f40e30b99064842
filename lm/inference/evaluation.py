"""Scoring a stored model on a text: one that is given, or that of its own run."""

from typing import Any

from lm.console import progress
from lm.data.config import DataConfig
from lm.data.corpus import Corpus
from lm.data.encoding import encode_for_scoring
from lm.data.history import Scored, TokenizedText
from lm.data.masks import trained_tokens
from lm.data.speakers import name_among
from lm.data.summary import require_lossless
from lm.errors import UserError, require
from lm.inference.language_model import LanguageModel
from lm.inference.scoring import losses_by_token, score_of, windows
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model
from lm.storage.records import Damaged
from lm.storage.texts import corpus_of, history_of


def evaluate(
    model: LanguageModel,
    path: str,
    data: DataConfig | None,
    ignore_roles: list[str] | None,
    stride: int | None,
    include_seen: bool,
) -> dict[str, Any]:
    """Return what `lm eval --json` prints. `path` is the model's. Its masks are used, unless roles are named."""
    context = model.model.max_length
    require(stride is None or 0 < stride <= context, "--stride", stride, f"from 1 to {context}")
    loss = run.config().get("loss", {}) if (run := _own_run(path)) else {}
    symbols = loss.get("ignore_symbols", [])
    roles = ignore_roles or loss.get("ignore_roles", list(model.speakers.masked))
    if data:
        history = history_of(path)
        tokens, size, marked, speakers, lost = encode_for_scoring(data, model.tokenizer, history)
        roles = [name_among(role, model.tokenizer.roles) for role in roles]
        text = TokenizedText(tokens, model.tokenizer, speakers)
        scored, seen, unknown_past = text.without(history.passages), 0.0, bool(history.has_gaps)
        if include_seen:
            scored, seen = Scored.all_of(text.sizes), scored.left_out
    else:
        corpus = own_corpus(model, path)
        tokens, size, marked, scored = corpus.val, corpus.val_bytes, corpus.val_marked, corpus.val_scored
        roles = corpus.own_roles(roles)
        lost, seen, unknown_past = corpus.summary.lost, corpus.summary.overlap, corpus.summary.unknown_past
        if include_seen and scored.left_out:
            scored, seen = Scored.all_of(corpus.text(tokens).sizes), scored.left_out
            size = scored.bytes
    require_lossless(lost, f"The tokenizer of {path}", "Score the model on text that is like its training text.")
    if scored.left_out and scored.is_empty:
        raise UserError(
            f"{path} was trained on all of this text, so there is nothing to score it on. "
            "Give it other text, or add --include-seen to see how well it remembers."
        )
    trained = trained_tokens(tokens, model.tokenizer, symbols, roles, marked, scored)
    if ignore_roles and not trained:
        raise UserError(f"--ignore-roles {' '.join(ignore_roles)} leaves no text to score. Name fewer roles.")

    parts = [window for window in windows(len(tokens), context, stride) if scored.flags[window.targets].any()]
    with progress("Scoring", sum(window.scored for window in parts)) as update:
        nats = losses_by_token(model.model, tokens, parts, on_progress=update)
    figures = score_of(nats[scored.flags], scored.bytes if scored.left_out else size)._asdict()
    if trained and trained.count < scored.count:
        figures |= {f"{name}_trained": n for name, n in score_of(nats[trained.flags], trained.bytes)._asdict().items()}
    shares = {"left_out": scored.left_out, "seen": seen, "unknown_past": unknown_past}
    return figures | shares | {"context": context, "stride": stride or context}


def own_corpus(model: LanguageModel, path: str, hint: str = "Name the text with --data.") -> Corpus:
    if not (run := _own_run(path)):
        raise UserError(f"{path} is not inside its run's folder, so lm does not know its text. {hint}")
    try:
        corpus = corpus_of(run, model.tokenizer)
    except Damaged:
        raise
    except UserError as error:  # its advice is about training
        reason = str(error).split(". ")[0].removeprefix("data.path=").rstrip(".")
        raise UserError(f"The text of {path} cannot be read now. {reason}. {hint}") from error
    if corpus.fingerprint != run.manifest().data_fingerprint:
        raise UserError(f"The text has changed since {path} was trained on it. {hint}")
    return corpus


def _own_run(path: str) -> RunFolder | None:
    folder = find_model(path).around
    return folder if folder.exists() or folder.checkpoint("last").is_file() else None  # the latter names what is lost
