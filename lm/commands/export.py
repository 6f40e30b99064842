"""Write a model out for transformers, or for llama.cpp and Ollama."""

import argparse

from lm.commands import add_model_arguments, chosen_run
from lm.console import say
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, with_device=False)
    parser.add_argument(
        "--to",
        required=True,
        choices=("hf", "gguf"),
        help="hf is for transformers, and gguf is for llama.cpp and Ollama",
    )
    parser.add_argument("--out", required=True, type=user_path, metavar="DIR", help="a new or empty folder to write to")
    parser.add_argument(
        "--roles", nargs=2, metavar=("YOU", "MODEL"), help="the speakers that a chat's user and assistant stand for"
    )


def run(args: argparse.Namespace) -> None:
    from lm.convert.exporting.targets import export

    say(export(chosen_run(args), args.to, args.out, args.plugins, args.roles or ()))
