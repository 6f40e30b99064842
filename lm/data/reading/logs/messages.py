"""The messages that every kind of log is turned into, and what the readers of logs share."""

import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lm.data.config import DataConfig
from lm.data.reading.omissions import Omissions

NOTICES = "Left out system notices"
MEDIA = "Left out messages that are only media, or empty"
Person = tuple[str, object] | None  # the chat program, and the speaker's id in it


class Message(NamedTuple):
    speaker: str
    text: str
    time: Any = None  # as the log has it
    channel: Hashable = None  # None is the file's own
    has_attachment: bool = False
    person: Person = None
    is_bot: bool = False


class LeftOut(NamedTuple):
    what: str  # opens the warning
    text: Any = None


Entry = Message | LeftOut
Entries = Iterator[tuple[int, Entry]]  # each after the number of its line or row


class Log(NamedTuple):
    """The reader for a file that is a log."""

    kind: str
    read: Callable[..., Iterator]  # It gives the entries of a row, or those of the file with their line numbers.
    folders: Sequence[Path] = ()  # whose other files are settings and attachments
    is_export: bool = True
    is_in_order: bool = False  # whatever its times say


@dataclass
class LogFile:
    """What the reader of a row can know beside that row."""

    path: Path
    config: DataConfig
    edition: int  # of the reader
    json_at: Callable[[Path], Any]  # the content of another file of the export, or None; * stands for its folder
    names: dict[str, str]  # by the ids that mentions use; all files add to it
    omissions: Omissions
    header: dict[str, Any] = field(default_factory=dict)  # the fields before the row's list, and its `number`


# Discord writes these itself, and its exports as CSV or text do not set them apart from what people said.
DISCORD_NOTICE = re.compile(
    r"(Pinned a message|Joined the server|Started a (call|thread)( that lasted .*)?|Left the group"
    r"|(Added|Removed) .{1,40} (to|from) the group|(Added|Removed) a recipient|Changed the channel icon)\."
    r"|Changed the channel name: .*"
)
