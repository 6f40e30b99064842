"""Score a model on any text, or see how much of its training text it copies."""

import argparse
import json
import sys
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import lm
from lm.commands import add_plugin_flag
from lm.console import progress, say
from lm.errors import UserError, require

if TYPE_CHECKING:
    from lm.data.config import DataConfig
    from lm.data.corpus import Corpus
    from lm.inference.language_model import LanguageModel

TOKENS_PER_BATCH = 4096
SAMPLES_PER_BATCH = 16
TOKENS_PER_SAMPLE = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", help="a run, a model folder or a checkpoint")
    add("--data", nargs="+", metavar="PATH", help="files, folders, globs or URLs; default: the run's validation text")
    add("--text-field", metavar="NAME", help="as data.text_field in training")
    add("--encoding", default="utf-8", help="as data.encoding in training")
    add("--stride", type=int, metavar="N", help="start a window every N tokens: slower, but with more context")
    add("--device", default="cpu", help="cpu (default), cuda or mps")
    add("--json", action="store_true", help="print one JSON object")
    add_plugin_flag(parser)
    add = parser.add_argument_group("memorization").add_argument
    add("--memorization", action="store_true", help="look for sampled text in the run's training text, or in --data")
    add("--samples", type=int, default=64, metavar="N", help="how many texts to sample (default 64)")
    add("--min-bytes", type=int, default=50, metavar="N", help="the shortest passage that is a copy (default 50)")
    add("--seed", type=int, default=0, help="for the samples (default 0)")


def run(args: argparse.Namespace) -> None:
    require(args.samples > 0, "--samples", args.samples, "above 0")
    require(args.min_bytes >= 8, "--min-bytes", args.min_bytes, "8 or more")
    model = lm.load(args.run, args.device, args.plugins)
    with redirect_stdout(sys.stderr) if args.json else nullcontext():
        figures = _memorization(model, args) if args.memorization else _score(model, args)
    if args.json:
        say(json.dumps(figures))


def _given_data(args: argparse.Namespace) -> "DataConfig":
    from lm.data.config import DataConfig

    return DataConfig(path=args.data, text_field=args.text_field, encoding=args.encoding)


def _own_data(model: "LanguageModel", args: argparse.Namespace) -> tuple["DataConfig", "Corpus"]:
    from lm.data.config import DataConfig, TokenizerConfig
    from lm.data.corpus import prepare
    from lm.runs.folder import RunFolder
    from lm.runs.model_folder import find_model

    folder = RunFolder(find_model(args.run).weights.absolute().parents[1])
    if not folder.exists():
        raise UserError(f"{args.run} is a model without its run, so its text is not known. Name the text with --data.")
    data = DataConfig(**folder.config()["data"])
    corpus = prepare(data, TokenizerConfig(), model.tokenizer)
    if corpus.fingerprint != folder.manifest().data_fingerprint:
        raise UserError(f"The text has changed since {args.run} was trained on it. Name the text to use with --data.")
    return data, corpus


def _score(model: "LanguageModel", args: argparse.Namespace) -> dict[str, Any]:
    from lm.data.corpus import encode_for_scoring
    from lm.inference.scoring import Score, summed_loss, windows

    context = model.model.config.context
    require(args.stride is None or 0 < args.stride <= context, "--stride", args.stride, f"from 1 to {context}")
    if args.data:
        tokens, size = encode_for_scoring(_given_data(args), model.tokenizer)
    else:
        corpus = _own_data(model, args)[1]
        tokens, size = corpus.val, corpus.val_bytes
    parts = windows(len(tokens), context, args.stride)
    with progress("Scoring", len(parts)) as update:
        nats = summed_loss(model.model, tokens, parts, max(1, TOKENS_PER_BATCH // context), update)
    score = Score(nats, len(tokens) - 1, size)
    if not args.json:
        say(f"{score.bits_per_byte:.4f} bits per byte, loss {score.loss:.4f}, perplexity {score.perplexity:,.2f}")
        say(f"over {score.tokens:,} tokens and {size:,} bytes, in windows of {context} every {args.stride or context}")
    figures = {"loss": score.loss, "perplexity": score.perplexity, "bpb": score.bits_per_byte}
    return figures | {"tokens": score.tokens, "bytes": size, "context": context, "stride": args.stride or context}


def _memorization(model: "LanguageModel", args: argparse.Namespace) -> dict[str, Any]:
    from lm.data.corpus import all_texts, training_texts
    from lm.inference.memorization import find_copies

    texts = all_texts(_given_data(args)) if args.data else training_texts(_own_data(model, args)[0])
    samples: list[str] = []
    with progress("Sampling", args.samples) as update:
        for first in range(0, args.samples, SAMPLES_PER_BATCH):
            prompts = [""] * min(SAMPLES_PER_BATCH, args.samples - first)
            samples += model.generate(prompts, max_new_tokens=TOKENS_PER_SAMPLE, stop_tokens=[], seed=args.seed + first)
            update(len(samples))
    found = find_copies(samples, texts, args.min_bytes)
    if not args.json:
        say(
            f"{found.copied_fraction:.1%} of the sampled text is copied word for word, in passages of "
            f"{args.min_bytes} bytes or more ({found.samples_with_copies} of {args.samples} samples have one)."
        )
        if found.longest_bytes:
            say(f"The longest has {found.longest_bytes} bytes: {json.dumps(found.longest_passage, ensure_ascii=False)}")
        say("These samples had no prompt. A prompt from the training text can draw out more.")
    settings = {"samples": args.samples, "min_bytes": args.min_bytes}
    return {"copied_fraction": found.copied_fraction, **asdict(found), **settings}
