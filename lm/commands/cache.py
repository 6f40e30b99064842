"""List the tokens and downloads that lm keeps, or remove those that are no longer used."""

import argparse
import time

from lm.console import say
from lm.errors import UserError, require
from lm.privacy import without_credentials

DEFAULT_DAYS = 30
SECONDS_PER_DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prune", action="store_true", help="remove entries that are damaged, unfinished or no longer used")
    add(
        "--days",
        type=float,
        metavar="N",
        help=f"prune what is unused for N days (default {DEFAULT_DAYS}); 0 removes all",
    )


def run(args: argparse.Namespace) -> None:
    from rich.filesize import decimal

    from lm.data.cache import cache_root, entries

    if args.days is not None and not args.prune:
        raise UserError("--days only applies to --prune. Add --prune, or leave --days out.")
    days = DEFAULT_DAYS if args.days is None else args.days
    require(days >= 0, "--days", days, "0 or more")
    found = sorted(entries(), key=lambda entry: -entry.last_used)
    oldest = time.time() - days * SECONDS_PER_DAY
    broken = "damaged", "unfinished"
    stale = [entry for entry in found if entry.state in broken or not days or entry.last_used < oldest]
    shown = [entry for entry in stale if entry.remove()] if args.prune else found

    if shown:
        say(f"{'Last used':<10}  {'Size':>9}  {'Kind':<8}  {'State':<10}  Made from")
    for entry in shown:
        day = time.strftime("%Y-%m-%d", time.localtime(entry.last_used))
        source = without_credentials(entry.source) or entry.folder.name
        say(f"{day}  {decimal(entry.bytes):>9}  {entry.kind:<8}  {entry.state:<10}  {source}")
    total = f"{len(shown):,} {'entry' if len(shown) == 1 else 'entries'}, {decimal(sum(e.bytes for e in shown))}"
    if args.prune:
        say(f"Removed {total}, from {cache_root()}. {len(found) - len(shown):,} left.")
    else:
        say(f"{total}, in {cache_root()}.")
        if stale:
            say(f"`lm cache --prune` would free {decimal(sum(entry.bytes for entry in stale))}.")
