"""List the runs below a folder, with their scores and the settings that differ."""

import argparse
import math
from typing import Any

from lm.console import say, say_aside, say_json
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=user_path, nargs="?", default="runs", metavar="FOLDER", help="default: %(default)s")
    add(
        "--where",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="only the runs with this value; also !=, < and >, in quotes such as 'val_bpb<2' (can be repeated)",
    )
    add("--sort", default="score", metavar="KEY", help="the lowest first, by a key such as date (default: %(default)s)")
    add("--reverse", action="store_true", help="the highest first")
    add("--json", action="store_true", help="print a list, with every key of each run")


def run(args: argparse.Namespace) -> None:
    from lm.storage.listing import in_order, list_runs, read_condition, require_key, tables, warn_of_several_texts

    conditions = list(map(read_condition, args.where))
    found = list_runs(args.folder)
    for key, _ in conditions:
        require_key(key, "--where", found)
    require_key(args.sort, "--sort", found)
    rows = [row for row in found if all(holds(row) for _, holds in conditions)]
    rows = in_order(rows, args.sort, args.reverse)

    if not rows:
        wanted = f" with {' and '.join(args.where)}, of {len(found):,} in all" if found else ""
        say_aside(f"{args.folder} holds no runs{wanted}.")
    if args.json:
        warn_of_several_texts(rows)
        say_json([{key: _for_json(value) for key, value in row.items()} for row in rows])
    elif rows:
        say(tables(rows, [args.sort, *dict(conditions)]))


def _for_json(value: Any) -> Any:
    """JSON has no infinity, but a setting can be one."""
    if isinstance(value, list):
        return list(map(_for_json, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, int | str | None) else str(value)
