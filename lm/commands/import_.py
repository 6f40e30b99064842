"""Make a model folder from any causal model that transformers has built in, or from a micro or GPT checkpoint."""

import argparse

from lm.console import say
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a folder, a checkpoint, or OWNER/NAME on the Hugging Face hub")
    parser.add_argument("--tokenizer", type=user_path, metavar="FILE", help="the SentencePiece model of a checkpoint")
    parser.add_argument("--out", required=True, type=user_path, metavar="DIR", help="a new or empty folder to write to")
    parser.add_argument("--no-chat-template", action="store_true", help="leave out the model's chat template")


def run(args: argparse.Namespace) -> None:
    from lm.convert.importing.models import import_model

    say(import_model(args.source, args.tokenizer, args.out, not args.no_chat_template))
