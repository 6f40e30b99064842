"""Score a model on any text or on standard tasks, or see how much of its training text it copies."""

import argparse
import json
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lm
from lm.commands import add_plugin_flag, add_reading_flags, advising_flags, data_from_flags
from lm.console import progress, say
from lm.errors import UserError, require

if TYPE_CHECKING:
    from lm.data.corpus import Corpus
    from lm.inference.language_model import LanguageModel
    from lm.inference.memorization.extraction import Extraction
    from lm.inference.memorization.rare_passages import Passage
    from lm.runs.folder import RunFolder

MINUTES = 5
PASSAGES_SHOWN = 200
DATA_FLAG = {"data.path": "--data"}
# The flags that only some kinds of evaluation read.
FLAGS = {
    "score": ("data", "stride", "ignore_roles"),
    "memorization": ("data", "memorization", "minutes"),
    "tasks": ("tasks", "limit", "fewshot", "download", "no_chat_template"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="a run, a model folder or a checkpoint")
    add("--data", nargs="+", metavar="PATH", help="files, folders, globs or URLs; default: the run's validation text")
    add_reading_flags(parser)
    add("--stride", type=int, metavar="N", help="start a window every N tokens: slower, but with more context")
    add("--ignore-roles", nargs="+", metavar="ROLE", help="also score without these turns; default: as in training")
    add("--device", default="cpu", help="cpu (default), cuda or mps")
    add("--json", action="store_true", help="print one JSON object")
    add_plugin_flag(parser)
    add = parser.add_argument_group("tasks of lm-evaluation-harness").add_argument
    add("--tasks", nargs="+", metavar="TASK", help="names such as hellaswag, or .yaml task files")
    add("--limit", type=int, metavar="N", help="use only the first N examples of each task")
    add("--fewshot", type=int, metavar="N", help="put N solved examples before each question")
    add("--download", action="store_true", default=None, help="let the tasks fetch their data from Hugging Face")
    add("--no-chat-template", action="store_true", default=None, help="give a chat model the prompts as plain text")
    add = parser.add_argument_group("memorization").add_argument
    add(
        "--memorization",
        action="store_true",
        default=None,
        help="list what the model writes word for word of its training text, or of --data",
    )
    add("--minutes", type=float, metavar="M", help=f"how long to search the text (default {MINUTES})")
    add("--samples", type=int, default=64, metavar="N", help="how many texts to generate (default 64)")
    add("--min-bytes", type=int, default=50, metavar="N", help="the shortest copy to count in those (default 50)")
    add("--seed", type=int, default=0, help="for the samples, and the order of the search (default 0)")


def run(args: argparse.Namespace) -> None:
    require(args.samples > 0, "--samples", args.samples, "above 0")
    require(args.min_bytes >= 8, "--min-bytes", args.min_bytes, "8 or more")
    require(args.minutes is None or args.minutes > 0, "--minutes", args.minutes, "above 0")
    require(args.limit is None or args.limit > 0, "--limit", args.limit, "above 0")
    require(args.fewshot is None or args.fewshot >= 0, "--fewshot", args.fewshot, "0 or more")
    kind = "tasks" if args.tasks else "memorization" if args.memorization else "score"
    for flag in (flag for flags in FLAGS.values() for flag in flags if flag not in FLAGS[kind]):
        if getattr(args, flag) is not None:
            needed = "tasks" if flag in FLAGS["tasks"] else "memorization"
            why = f"without --{needed}" if needed == "tasks" or kind == "score" else f"with --{kind}"
            raise UserError(f"--{flag.replace('_', '-')} would do nothing {why}. Leave it out.")
    if not args.data and (args.text_field or args.template or args.encoding != "utf-8" or args.quotes is not None):
        raise UserError("--text-field, --template, --encoding and --quotes say how to read --data. Give that too.")
    model = lm.load(args.run, args.device, args.plugins)
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        figures = {"score": _score, "memorization": _memorization, "tasks": _tasks}[kind](model, args)
    if args.json:
        say(json.dumps(figures))


def _own_run(args: argparse.Namespace) -> "RunFolder | None":
    from lm.runs.folder import RunFolder
    from lm.runs.model_folder import find_model

    folder = RunFolder(find_model(args.run).weights.absolute().parents[1])
    return folder if folder.exists() or folder.checkpoint("last").is_file() else None  # the latter names what is lost


def _own_corpus(model: "LanguageModel", args: argparse.Namespace) -> "Corpus":
    from lm.runs.records import Damaged
    from lm.runs.texts import corpus_of

    if not (run := _own_run(args)):
        raise UserError(f"{args.run} is a model without its run, so its text is not known. Name the text with --data.")
    try:
        corpus = corpus_of(run, model.tokenizer)
    except Damaged:
        raise
    except UserError as error:  # its advice is about training
        raise UserError(
            f"The text of {args.run} cannot be read now, so name it with --data. {_reason(error)}"
        ) from error
    if corpus.fingerprint != run.manifest().data_fingerprint:
        raise UserError(f"The text has changed since {args.run} was trained on it. Name the text to use with --data.")
    return corpus


def _reason(error: UserError) -> str:
    return str(error).split(". ")[0].removeprefix("data.path=").rstrip(".") + "."


def _score(model: "LanguageModel", args: argparse.Namespace) -> dict[str, Any]:
    from lm.data.corpus import encode_for_scoring
    from lm.data.masks import trained_in_validation, trained_tokens
    from lm.data.speakers import name_among
    from lm.inference.scoring import TOKENS_PER_BATCH, Score, summed_loss, windows

    context = model.model.config.context
    require(args.stride is None or 0 < args.stride <= context, "--stride", args.stride, f"from 1 to {context}")
    symbols, roles = _masks(model, args)
    if args.data:
        with advising_flags(DATA_FLAG):
            tokens, size, marked = encode_for_scoring(data_from_flags(args, args.data), model.tokenizer)
        roles = [name_among(role, model.tokenizer.roles) for role in roles]
        trained = trained_tokens(tokens, model.tokenizer, symbols, roles, marked)
    else:
        corpus = _own_corpus(model, args)
        tokens, size, trained = corpus.val, corpus.val_bytes, trained_in_validation(corpus, symbols, roles)
    if args.ignore_roles and not trained:
        raise UserError(f"--ignore-roles {' '.join(args.ignore_roles)} leaves no text to score. Name fewer roles.")
    parts, batch_size = windows(len(tokens), context, args.stride), max(1, TOKENS_PER_BATCH // context)
    with progress("Scoring", len(parts)) as update:
        nats = summed_loss(model.model, tokens, parts, batch_size, update, trained.flags if trained else None)
    scores = {"": Score(nats[0], len(tokens) - 1, size)}
    if trained and trained.count < len(tokens) - 1:
        scores["_trained"] = Score(nats[1], trained.count, trained.bytes)

    figures: dict[str, Any] = {}
    for suffix, score in reversed(scores.items()):
        numbers = {"loss": score.loss, "perplexity": score.perplexity, "bpb": score.bits_per_byte}
        figures |= {key + suffix: n for key, n in (numbers | {"tokens": score.tokens, "bytes": score.bytes}).items()}
        if not args.json:
            which = "" if len(scores) == 1 else "Trained tokens: " if suffix else "All tokens: "
            say(f"{which}{numbers['bpb']:.4f} bits per byte, loss {score.loss:.4f}, perplexity {score.perplexity:,.2f}")
            extent = f"{score.tokens:,} tokens and {score.bytes:,} bytes"
            say(f"over {extent}, in windows of {context} every {args.stride or context}")
    return figures | {"context": context, "stride": args.stride or context}


def _masks(model: "LanguageModel", args: argparse.Namespace) -> tuple[list[str], list[str]]:
    """The symbols and the roles: those that training left out of its loss, unless roles are named."""
    run = _own_run(args)
    loss = run.config().get("loss", {}) if run else {}
    return loss.get("ignore_symbols", []), args.ignore_roles or loss.get("ignore_roles", list(model.cast.masked))


def _tasks(model: "LanguageModel", args: argparse.Namespace) -> dict[str, Any]:
    from lm.inference.harness.tasks import figures_of, run_tasks

    tasks = [task for given in args.tasks for task in ([given] if Path(given).is_file() else given.split(",")) if task]
    roles = None if args.no_chat_template else model.roles
    results = run_tasks(model, tasks, limit=args.limit, fewshot=args.fewshot, download=args.download, chat=bool(roles))
    if roles and not args.json:
        say(f"In the model's chat format: {roles.asks} asks, and {roles.answers} answers.")
    figures = figures_of(results)
    examples = {task: counts["effective"] for task, counts in results["n-samples"].items()}
    for task, found in figures.items() if not args.json else ():
        say(task + (f" ({examples[task]:,} examples)" if task in examples else ""))
        for metric, figure in found.items():
            shown = [f"{number:.4f}" for number in figure.values() if number is not None]
            say(f"  {metric}: {' ± '.join(shown) or 'none'}")
    speakers = [roles.asks, roles.answers] if roles else None
    return {"tasks": figures, "examples": examples, "fewshot": results["n-shot"], "roles": speakers}


def _memorization(model: "LanguageModel", args: argparse.Namespace) -> dict[str, Any]:
    from lm.data.corpus import encode_for_scoring
    from lm.inference.memorization.extraction import extract

    if args.data:
        with advising_flags(DATA_FLAG):
            train = encode_for_scoring(data_from_flags(args, args.data), model.tokenizer)[0]
        held_out = None
    else:
        corpus = _own_corpus(model, args)
        train = corpus.train
        held_out = corpus.val
    settings = {"samples": args.samples, "min_bytes": args.min_bytes}
    found = extract(model, train, held_out, seconds=60 * (args.minutes or MINUTES), seed=args.seed, **settings)
    if not args.json:
        _show_extraction(found, args)
    copying = found.greedy + found.sampled
    return {
        "passages": [asdict(passage) | {"rare": passage.is_rare} for passage in found.passages],
        "checked_tokens": found.checked_tokens,
        "training_tokens": found.training_tokens,
        "greedy_copied_fraction": found.greedy.copied_fraction,
        "copied_fraction": copying.copied_fraction,
        **asdict(copying),
        **settings,
    }


def _show_extraction(found: "Extraction", args: argparse.Namespace) -> None:
    """The summary comes last, since the lists can fill the screen."""
    rare = [passage for passage in found.passages if passage.is_rare]
    _list_passages("Rare passages", rare)
    _list_passages("Frequent passages (stock phrases, or secrets that are often repeated)", found.passages[len(rare) :])
    if found.checked_tokens < found.training_tokens:
        say(
            f"Only a part of the training text was checked: {found.checked_tokens:,} of {found.training_tokens:,} "
            "tokens. The rest may hold more. Raise --minutes to check it all."
        )
    else:
        say(f"Checked all {found.training_tokens:,} tokens of the training text.")
    say(
        f"Passages that the model writes word for word, given the text before them: {len(rare):,} rare, "
        f"{len(found.passages) - len(rare):,} frequent."
    )
    copying = found.greedy + found.sampled
    say(
        f"Of {args.samples} texts that it wrote after prompts from the training text, {copying.copied_fraction:.1%} is "
        f"copied in passages of {args.min_bytes} bytes or more ({found.greedy.copied_fraction:.1%} of the greedy ones)."
    )
    if copying.longest_bytes:
        say(f"The longest has {copying.longest_bytes} bytes: {_quoted(copying.longest_passage)}")


def _list_passages(title: str, passages: list["Passage"]) -> None:
    if not passages:
        return
    say(f"{title}:")
    for passage in passages[:PASSAGES_SHOWN]:
        say(f"  {passage.occurrences:>3} × {_quoted(passage.text)} after {_quoted(passage.prompt)}")
    if len(passages) > PASSAGES_SHOWN:
        say(f"  and {len(passages) - PASSAGES_SHOWN:,} more. --json lists them all.")
    say()


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
