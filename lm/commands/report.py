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
    parser.add_argument("--by", metavar="KEY", help="give a verdict at each level of this key, such as train.epochs")
    parser.add_argument(
        "--metric",
        choices=["final", "best"],
        help="compare each run's last score, or its best one (default: what the sweep chose, or else final)",
    )
    parser.add_argument("--out", type=user_path, metavar="DIR", help="write the report here, not beside the runs")
    parser.add_argument("--json", action="store_true", help="print only report.json")


def run(args: argparse.Namespace) -> None:
    from lm.reporting import make_report, print_json, print_report

    choices = {"tuned": args.tuned, "baselines": args.baseline, "by": args.by, "metric": args.metric}
    report = make_report(args.folder, out=args.out, **choices)
    if args.json:
        print_json(report)
    else:
        print_report(report)
