"""Generate text with a trained model, or talk to one that was trained on chats."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import lm
from lm.commands import add_model_arguments, chosen_run
from lm.console import harmless, say, say_aside, warn

if TYPE_CHECKING:
    from lm.inference.language_model import LanguageModel

NUMBERS = {
    "--max-new-tokens": (int, "write at most N tokens (default 200)"),
    "--min-new-tokens": (int, "do not let the model end its text before it has written N tokens"),
    "--temperature": (float, "lower is more predictable, and 0 always takes the likeliest token (default 0.9)"),
    "--top-k": (int, "choose among the N likeliest tokens, or with 0 among all of them (default 40)"),
    "--top-p": (float, "choose among the likeliest tokens whose probabilities add up to N (default 1)"),
    "--min-p": (float, "leave out tokens that are less than N times as likely as the likeliest (default 0)"),
    "--repetition-penalty": (float, "above 1, make the tokens of the prompt and output less likely (default 1)"),
    "--frequency-penalty": (float, "subtract N, from -2 to 2, from a token's logit each time that it is written"),
    "--presence-penalty": (float, "subtract N, from -2 to 2, from a token's logit once it has been written"),
    "--phrase-penalty": (
        float,
        "subtract N from the logit of a token that would repeat three tokens of the output (default 1 when sampling "
        "from a model with ideas.counts or ideas.recent, and otherwise 0)",
    ),
    "--copying": (
        float,
        "with ideas.counts or ideas.recent, multiply the weight of the predictions that tend to copy text by N, which "
        "is above 0 and at most 1 (default 0.02)",
    ),
    "--best-of": (int, "write N texts, up to 32, and keep the one that is most specific to the prompt"),
    "--seed": (int, "the same seed gives the same text (default: a random one)"),
}


def _token(text: str) -> int | str:
    return int(text) if text.isascii() and text.isdigit() else text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    add("--prompt", action="append", help="the text to continue (can be repeated)")
    add("--chat", action="store_true", help="answer each line that you type, or each --prompt; Ctrl-D ends the chat")
    add("--system", help="with --chat, the system message that the chat starts with")
    add("--roles", nargs=2, metavar=("YOU", "MODEL"), help="with --chat, the speaker who asks and the one who answers")
    # An option that is not given stays out of the namespace, so that the defaults live in one place.
    add = parser.add_argument_group("sampling", argument_default=argparse.SUPPRESS).add_argument
    for flag, (kind, meaning) in NUMBERS.items():
        add(flag, type=kind, metavar="N", help=meaning)
    add(
        "--ban",
        dest="banned",
        action="append",
        type=_token,
        metavar="TOKEN",
        help="never write this token, given as an id or as a name such as '<url>' (can be repeated)",
    )
    add("--stop", action="append", metavar="TEXT", help="end the output just before this text (can be repeated)")
    add("--compile", action="store_true", help="generate faster after a slow start; this needs a C++ compiler")


def run(args: argparse.Namespace) -> None:
    if not args.chat and (args.system or args.roles):
        raise lm.UserError("--system and --roles are for chats. Add --chat.")
    path = chosen_run(args)  # before the slow imports
    from lm.inference.language_model import OPTIONS

    model = lm.load(path, args.device, args.plugins)
    if not model.model.cacheable:
        warn("An idea in this model does not work with the key-value cache, so it generates slowly.")
    options = {key: value for key, value in vars(args).items() if key in OPTIONS}
    prompts = args.prompt or [""]
    if args.chat:
        _chat(model, args, options)
        return
    if model.roles and model.roles.continues:
        say_aside(f"The model continues the text as {model.roles.continues}. To get an answer, add --chat.")
    if len(prompts) == 1:
        _show(model.stream(prompts[0], **options), lead=prompts[0])
    else:
        _write("\n---\n".join(map(str.__add__, prompts, model.generate(prompts, **options))) + "\n")


def _write(text: str) -> None:
    """A pipe gets the model's text exactly. A terminal would obey its control characters."""
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def _show(pieces: Iterator[str], lead: str) -> str:
    _write(lead)
    text = ""
    for piece in pieces:
        _write(piece)
        text += piece
    say()
    return text


def _chat(model: "LanguageModel", args: argparse.Namespace, options: dict[str, Any]) -> None:
    from lm.inference.chat_roles import choose_roles

    roles = choose_roles(model.tokenizer, model.speakers, *args.roles or ())
    if args.system and not model.tokenizer.takes("system"):
        speakers = ", ".join(model.tokenizer.roles)
        raise lm.UserError(f"This model has seen no system message: its speakers are {speakers}. Leave out --system.")
    messages = [{"role": "system", "content": args.system}] if args.system else []
    say_aside(roles.describe() + ("" if args.roles else " To change that, add --roles YOU MODEL."))
    for line in args.prompt or _typed_lines(harmless(f"{roles.asks}: ")):
        messages.append({"role": roles.asks, "content": line})
        reply = _show(model.chat(messages, roles.answers, **options), lead=f"{roles.answers}: ")
        messages.append({"role": roles.answers, "content": reply})


def _typed_lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            line = input(prompt if sys.stdin.isatty() else "")
        except EOFError:
            return
        if line.strip():
            yield line
