"""Make a model folder from GPT-2, or from a checkpoint of the original micro or GPT code."""

import argparse
from pathlib import Path

from lm.console import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint, a folder, or a name on the hub such as openai-community/gpt2")
    parser.add_argument("--tokenizer", type=Path, metavar="FILE", help="the SentencePiece model of a checkpoint")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    from lm.convert.importing import import_model

    say(import_model(args.source, args.tokenizer and args.tokenizer.expanduser(), args.out.expanduser()))
