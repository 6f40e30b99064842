"""Score a model on any text or on standard tasks, judge its replies, or see how much of its training text it copies."""

import argparse
import json
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lm
from lm.commands import (
    add_model_arguments,
    add_reading_flags,
    advising_flags,
    chosen_run,
    data_from_flags,
    reading_settings,
)
from lm.console import all_aside, say
from lm.errors import UserError, require

if TYPE_CHECKING:
    from lm.inference.language_model import LanguageModel
    from lm.inference.memorization import RecalledPassage

MINUTES = 5
SAMPLES = 64
MIN_BYTES = 50
PASSAGES_SHOWN = 200
EXAMPLES_SHOWN = 5
# The flags that only some kinds of evaluation read.
FLAGS = {
    "score": ("data", "context", "stride", "ignore_roles", "include_seen"),
    "memorization": ("data", "memorization", "minutes", "samples", "min_bytes", "seed"),
    "tasks": ("tasks", "limit", "fewshot", "download", "no_chat_template"),
    "replies": ("replies", "limit"),
}

Output = tuple[dict[str, Any], list[str]]  # for --json, and as text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_arguments(parser)
    add("--data", nargs="+", metavar="PATH", help="files, folders, globs or URLs (default: the run's validation text)")
    add_reading_flags(parser)
    add("--context", type=int, metavar="N", help="score in windows of N tokens (default: the most the model can read)")
    add(
        "--stride",
        type=int,
        metavar="N",
        help="start a window every N tokens, which is slower but gives each token more context; "
        "compare only scores with the same stride",
    )
    add(
        "--ignore-roles",
        nargs="+",
        metavar="ROLE",
        help="also give a score without these speakers' turns (default: the speakers that training masked)",
    )
    add("--include-seen", action="store_true", default=None, help="also score passages that the model was trained on")
    add("--replies", action="store_true", default=None, help="measure a chat model's replies on the validation chats")
    add("--json", action="store_true", help="print the results as one JSON object")
    add = parser.add_argument_group("tasks of lm-evaluation-harness").add_argument
    add("--tasks", nargs="+", metavar="TASK", help="task names such as hellaswag, or .yaml files, which can run code")
    add("--limit", type=int, metavar="N", help="use the first N examples of each task, or with --replies N replies")
    add("--fewshot", type=int, metavar="N", help="put N solved examples before each question")
    add("--download", action="store_true", default=None, help="let the tasks fetch their data from Hugging Face")
    add("--no-chat-template", action="store_true", default=None, help="give a chat model the prompts as plain text")
    add = parser.add_argument_group("memorization").add_argument
    lists = "list the passages of the training text, or of --data, that the model can write word for word"
    add("--memorization", action="store_true", default=None, help=lists)
    add("--minutes", type=float, metavar="M", help=f"search the text for at most M minutes (default {MINUTES})")
    add("--samples", type=int, metavar="N", help=f"generate N texts, and check them for copying (default {SAMPLES})")
    add("--min-bytes", type=int, metavar="N", help=f"count copied passages of N bytes or more (default {MIN_BYTES})")
    add("--seed", type=int, help="the seed for the generated texts and for the order of the search (default 0)")


def run(args: argparse.Namespace) -> None:
    evaluations = {"tasks": _tasks, "memorization": _memorization, "replies": _replies, "score": _score}
    kind = next(kind for kind in evaluations if getattr(args, kind, True))
    _check_flags(args, kind)
    args.run = chosen_run(args)
    model = lm.load(args.run, args.device, args.plugins)
    with (
        all_aside() if args.json else nullcontext(),
        advising_flags({"data.path": "--data"}) if args.data else nullcontext(),
    ):
        args.data = args.data and data_from_flags(args, args.data)
        figures, lines = evaluations[kind](model, args)
    for line in [json.dumps(figures)] if args.json else lines:
        say(line)


def _check_flags(args: argparse.Namespace, kind: str) -> None:
    require(args.minutes is None or args.minutes > 0, "--minutes", args.minutes, "above 0")
    for flag, least in {"samples": 1, "min_bytes": 8, "limit": 10 if args.replies else 1, "fewshot": 0}.items():
        value = getattr(args, flag)
        require(value is None or value >= least, f"--{flag.replace('_', '-')}", value, f"{least} or more")
    for owner, flags in FLAGS.items():
        for flag in flags:
            if flag not in FLAGS[kind] and getattr(args, flag) is not None:
                why = f"without --{owner}" if owner == "tasks" or kind == "score" else f"with --{kind}"
                raise UserError(f"--{flag.replace('_', '-')} would do nothing {why}. Leave it out.")
    if not args.data and (given := reading_settings(args)):
        raise UserError(f"--{next(iter(given)).replace('_', '-')} says how to read --data. Add --data too.")


def _score(model: "LanguageModel", args: argparse.Namespace) -> Output:
    from lm.data.summary import UNKNOWN_PAST, percent
    from lm.inference.evaluation import evaluate
    from lm.inference.scoring import Score

    if args.context is not None:
        network = model.model
        longest = network.max_length
        if network.config.arch != "gpt2":  # GPT-2's table of positions was cut to the context.
            longest = max(longest, network.config.pretrained_context or 0)
        require(0 < args.context <= longest, "--context", args.context, f"from 1 to {longest}, the model's limit")
        network.config = replace(network.config, memory=args.context)
        network.max_length = args.context
    figures = evaluate(model, args.run, args.data, args.ignore_roles, args.stride, args.include_seen)
    seen = figures["seen"]
    label = f"; too optimistic, since the model was trained on {percent(seen)} of this text" if seen else ""
    label += f"; {UNKNOWN_PAST}" if figures["unknown_past"] else ""
    titles = {"_trained": "Trained tokens: ", "": "All tokens: "} if "bpb_trained" in figures else {"": ""}
    lines = []
    for suffix, title in titles.items():
        bpb, loss, perplexity, tokens, size = (figures[name + suffix] for name in Score._fields)
        lines += [
            f"{title}{bpb:.4f} bits per byte, loss {loss:.4f}, perplexity {perplexity:,.2f}{label}",
            f"over {tokens:,} tokens and {size:,} bytes, in windows of {figures['context']} tokens with a stride of "
            f"{figures['stride']}",
        ]
    if figures["left_out"]:
        lines.append(f"Left out: {percent(figures['left_out'])} of the text, since the model was trained on it.")
    return figures, lines


def _replies(model: "LanguageModel", args: argparse.Namespace) -> Output:
    from lm.inference.evaluation import own_corpus
    from lm.inference.replies import EXAMPLES, enough_replies, judge

    corpus = own_corpus(model, args.run, hint="Replies are judged only on a run's own validation text.")
    replies = enough_replies(model, corpus, args.limit or EXAMPLES)
    figures: dict[str, Any] = {"examples": len(replies.real)}
    lines = [*replies.examples(EXAMPLES_SHOWN)]
    lines.append(
        f"{f'On {len(replies.real):,} replies':<16}{'Model':>7}{'95% interval':>20}  By chance, or for the real replies"
    )
    for measure, (value, low, high, reference) in judge(replies):
        name = measure.__name__
        figures |= {name: value, f"{name}_interval": [low, high], f"{name}_reference": reference}
        lines.append(f"{name:<16}{value:>7.3f}{f'{low:.3f} to {high:.3f}':>20}{reference:>9.3f}  {measure.__doc__}")
    return figures, lines


def _tasks(model: "LanguageModel", args: argparse.Namespace) -> Output:
    from lm.inference.harness_tasks import figures_of, run_tasks

    tasks = [task for given in args.tasks for task in ([given] if Path(given).is_file() else given.split(",")) if task]
    roles = None if args.no_chat_template else model.roles
    results = run_tasks(model, tasks, args.limit, args.fewshot, args.download, chat=bool(roles))
    figures = figures_of(results)
    examples = {task: counts["effective"] for task, counts in results["n-samples"].items()}
    lines = [f"The tasks are asked as chats: {roles.asks} asks, and {roles.answers} answers."] if roles else []
    for task, found in figures.items():
        lines.append(f"{task} ({examples[task]:,} examples)" if task in examples else task)
        for metric, figure in found.items():
            shown = [f"{number:.4f}" for number in figure.values() if number is not None]
            lines.append(f"  {metric}: {' ± '.join(shown) or 'none'}")
    speakers = [roles.asks, roles.answers] if roles else None
    return {"tasks": figures, "examples": examples, "fewshot": results["n-shot"], "roles": speakers}, lines


def _memorization(model: "LanguageModel", args: argparse.Namespace) -> Output:
    from lm.inference.memorization import extract

    samples, min_bytes = args.samples or SAMPLES, args.min_bytes or MIN_BYTES
    found = extract(model, args.run, args.data, 60 * (args.minutes or MINUTES), samples, min_bytes, args.seed or 0)
    stored = [passage for passage in found.passages if passage.in_table]
    rare = [passage for passage in found.passages[len(stored) :] if passage.rare]
    frequent = found.passages[len(stored) + len(rare) :]
    # The summary comes last, since the lists can fill the screen.
    lines = [
        *_passage_lines("Rare passages", rare),
        *_passage_lines("Frequent passages (stock phrases, or secrets that are often repeated)", frequent),
        *_passage_lines("Passages in the model's n-gram counts, the least likely first", stored),
    ]
    if found.checked_tokens < found.training_tokens:
        lines.append(
            f"Only a part of the training text was checked: {found.checked_tokens:,} of {found.training_tokens:,} "
            "tokens. The model may have memorized more in the rest. Raise --minutes to check all of it."
        )
    else:
        lines.append(f"Checked all {found.training_tokens:,} tokens of the training text.")
    counts = f"{len(rare):,} rare, {len(frequent):,} frequent"
    lines.append(f"Passages that the model writes word for word, given the text before them: {counts}.")
    if stored:
        some = f"{len(stored):,}, such as {', '.join(_quoted(passage.text[:40]) for passage in stored[:5])}"
        lines.append(f"Numbers and unlikely strings that can be read from its n-gram counts: {some}.")
    lines.append(
        f"Of {samples} texts that it wrote after prompts from the training text, {found.copied_fraction:.1%} is "
        f"copied in passages of {min_bytes} bytes or more. Where it always took its likeliest token, that is "
        f"{found.greedy_copied_fraction:.1%}. If any passage is private, remove it from the text and train a new model."
    )
    if longest := found.longest_passage:
        lines.append(f"The longest has {len(longest.encode())} bytes: {_quoted(longest)}")
    return found._asdict() | {"passages": [passage._asdict() for passage in found.passages]}, lines


def _passage_lines(title: str, passages: list["RecalledPassage"]) -> Iterator[str]:
    if passages:
        yield f"{title}:"
        for passage in passages[:PASSAGES_SHOWN]:
            yield f"  {passage.occurrences:>3} × {_quoted(passage.text)} after {_quoted(passage.prompt)}"
        if len(passages) > PASSAGES_SHOWN:
            yield f"  and {len(passages) - PASSAGES_SHOWN:,} more. Add --json to list them all."
        yield ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
