"""Reads the .wandb files that offline W&B runs leave, so that tests see what would be uploaded."""

import json
import struct
from dataclasses import dataclass, field
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

FILE_HEADER = 7
BLOCK = 32 * 1024
FRAME = struct.Struct("<IHB")  # checksum, length, kind
WHOLE, LAST = 1, 4  # the kinds of frame that end a record


@dataclass
class OfflineRun:
    path: Path
    id: str = ""
    name: str = ""
    project: str = ""
    group: str = ""
    job_type: str = ""
    notes: str = ""
    tags: tuple = ()
    may_resume: bool = False
    config: dict = field(default_factory=dict)
    history: list = field(default_factory=list)
    summary: dict = field(default_factory=dict)  # as W&B shows it: each metric's last value, unless set by hand
    exit_code: int | None = None  # None if the run was never finished


def read_offline_runs(folder):
    """One record per file, oldest first. A resumed run has several, with one id."""
    files = {path.resolve() for path in Path(folder).rglob("*.wandb")}
    return [_read_run(path) for path in sorted(files, key=lambda path: (path.parent.name, path))]


def _read_run(path):
    run = OfflineRun(path)
    for record in _records(path.read_bytes()):
        match record.WhichOneof("record_type"):
            case "run":
                info = record.run
                run.id, run.name, run.project = info.run_id, info.display_name, info.project
                run.group, run.job_type, run.may_resume = info.run_group, info.job_type, info.resume
                run.notes, run.tags = info.notes, tuple(info.tags)
                _apply(run.config, info.config.update)
            case "config":
                _apply(run.config, record.config.update)
            case "history":
                run.history.append(_apply({}, record.history.item))
                run.summary |= run.history[-1]
            case "summary":
                _apply(run.summary, record.summary.update)
            case "exit":
                run.exit_code = record.exit.exit_code
    return run


def _apply(target, items):
    for item in items:
        *parents, key = item.nested_key or [item.key]
        node = target
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = json.loads(item.value_json)
    return target


def _records(data):
    position, pending = FILE_HEADER, b""
    while position + FRAME.size <= len(data):
        if (room := BLOCK - position % BLOCK) < FRAME.size:
            position += room
            continue
        _, length, kind = FRAME.unpack_from(data, position)
        start, position = position + FRAME.size, position + FRAME.size + length
        pending += data[start:position]
        if kind in (WHOLE, LAST) and position <= len(data):
            yield Record.FromString(pending)
            pending = b""


def metric_names(workspace):
    """Every logged metric that a dashboard draws. W&B accepts a misspelt one and shows an empty chart."""
    return {name for section in workspace.sections for panel in section.panels for name in panel_inputs(panel)[0]}


def panel_inputs(panel):
    """A panel's metrics and its config keys."""
    import wandb_workspaces.reports.v2 as wr

    is_curve = isinstance(panel, wr.LinePlot)
    inputs = [*panel.y, panel.x, panel.groupby] if is_curve else [column.metric for column in panel.columns]
    logged = [getattr(item, "name", item) for item in inputs if not isinstance(item, wr.Config)]
    return logged, [item.name for item in inputs if isinstance(item, wr.Config)]
