"""Save a W&B workspace that shows a sweep's runs by arm."""

import argparse

from lm.console import say
from lm.files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=user_path, nargs="?", metavar="DIR", help="the sweep's folder (default: all runs of the project)"
    )
    parser.add_argument("--project", default="lm", help="the W&B project (default: %(default)s)")
    parser.add_argument("--entity", default="", help="the W&B user or team (default: your own)")
    parser.add_argument("--dry-run", action="store_true", help="print the panels, and save nothing")


def run(args: argparse.Namespace) -> None:
    from lm.reporting.outputs.wandb_dashboard import build_workspace, outline, save_workspace

    workspace = build_workspace(args.folder, project=args.project, entity=args.entity)
    say(outline(workspace) if args.dry_run else f"Saved the dashboard: {save_workspace(workspace)}")
