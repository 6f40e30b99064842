"""Make a model folder from GPT-2, or from a checkpoint of the original micro or GPT code."""

import argparse

from lm.console import say
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a checkpoint, a folder, or a name on the hub such as openai-community/gpt2")
    parser.add_argument("--tokenizer", type=user_path, metavar="FILE", help="the SentencePiece model of a checkpoint")
    parser.add_argument("--out", required=True, type=user_path, metavar="DIR", help="a new or empty folder")


def run(args: argparse.Namespace) -> None:
    from lm.convert.importing import import_model

    say(import_model(args.source, args.tokenizer, args.out))
