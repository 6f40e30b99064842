"""Compare the runs in a folder, and say which choices help."""

import argparse

from lm.api import measure
from lm.commands import add_plugin_flag
from lm.console import all_aside, say_aside
from lm.errors import UserError
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders",
        type=user_path,
        nargs="+",
        metavar="DIR",
        help="a folder with runs anywhere below it; several folders are shown side by side",
    )
    add(
        "--tuned",
        action="append",
        default=[],
        metavar="KEY",
        help="compare each arm at its best value of this key, such as optim.lr (can be repeated)",
    )
    add(
        "--baseline",
        action="append",
        default=[],
        metavar="LEVEL",
        help="use this named arm, or a setting such as optim.lr=0.01, as the baseline (can be repeated)",
    )
    add("--by", metavar="KEY", help="give a verdict at each value of this key, such as train.epochs")
    add(
        "--metric",
        choices=["final", "best"],
        help="compare each run's last score, or its best one (default: what the sweep chose, or else final)",
    )
    add("--score", metavar="NAME", help="give the verdicts on this measure instead of bits per byte")
    add("--better", choices=["lower", "higher"], help="which direction of --score is better")
    add_plugin_flag(parser, "a file with your @lm.metric functions, or with the ideas that the models use")
    add("--out", type=user_path, metavar="DIR", help="write the report here instead of beside the runs")
    add("--json", action="store_true", help="print only report.json")
    add = parser.add_argument_group("one table, for a paper").add_argument
    add("--table", metavar="NAME", help="which table: effects, effects_by, speedups, arms, costs or another")
    add("--to", type=user_path, metavar="FILE", help="the .tex or .md file to write it to")
    add("--label", help=r"its label, for LaTeX's \ref (default: tab:NAME)")


def run(args: argparse.Namespace) -> None:
    from lm.reporting.answers import check_table_file, make_report, print_answer, print_json, write_table

    if (args.table or args.to or args.label) and not (args.table and args.to):
        raise UserError("To write one table, give both --table and --to, as in: --table effects --to effects.tex")
    if args.table:
        check_table_file(args.to, args.label)
    choices = {"tuned": args.tuned, "baselines": args.baseline, "by": args.by, "metric": args.metric}
    with all_aside():
        measure(args.folders, args.score, args.plugins)
    answer = make_report(*args.folders, out=args.out, score=args.score, better=args.better, **choices)
    if args.table:
        write_table(answer, args.table, args.to, args.label)
        say_aside(f"Wrote the table {args.table} to {args.to}.")
    (print_json if args.json else print_answer)(answer)
