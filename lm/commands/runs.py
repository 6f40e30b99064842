"""List the runs below a folder, with their scores and the settings that differ."""

import argparse
import json

from lm.console import say, say_aside
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        type=user_path,
        nargs="?",
        default="runs",
        metavar="FOLDER",
        help="where to look (default: %(default)s)",
    )
    add(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="list only the runs with this value (can be repeated); !=, < and > need quotes, as in 'val_bpb<2'",
    )
    add("--sort", default="score", metavar="KEY", help="the key to sort by, lowest first (default: %(default)s)")
    add("--reverse", action="store_true", help="sort with the highest first")
    add("--json", action="store_true", help="print JSON, with every key of each run")


def run(args: argparse.Namespace) -> None:
    from lm.storage.listing import in_order, list_runs, read_condition, require_key, tables, warn_of_several_texts

    conditions = list(map(read_condition, args.where))
    found = list_runs(args.folder)
    asked = [args.sort, *dict(conditions)]
    for key in asked:
        require_key(key, found)
    rows = [row for row in found if all(holds(row) for _, holds in conditions)]
    rows = in_order(rows, args.sort, args.reverse)

    if not rows:
        wanted = f" with {' and '.join(args.where)}, of {len(found):,} in all" if found else ""
        say_aside(f"{args.folder} holds no runs{wanted}.")
    if args.json:
        warn_of_several_texts(rows)
        # JSON has no infinity, but a setting can be one.
        say(json.dumps(json.loads(json.dumps(rows, default=str), parse_constant=lambda name: str(float(name)))))
    elif rows:
        say(tables(rows, asked))
