"""Compare the runs in a folder, and say which choices help."""

import argparse

from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=user_path, metavar="DIR", help="a folder with runs anywhere below it")
    parser.add_argument(
        "--tuned",
        action="append",
        default=[],
        metavar="KEY",
        help="compare each arm at its best level of this key, such as optim.lr (can be repeated)",
    )
    parser.add_argument(
        "--baseline",
        action="append",
        default=[],
        metavar="LEVEL",
        help="compare with this named arm, or a level such as optim.lr=0.01, and not with the first (can be repeated)",
    )


def run(args: argparse.Namespace) -> None:
    from lm.reporting import make_report, print_report

    print_report(make_report(args.folder, tuned=args.tuned, baselines=args.baseline))
