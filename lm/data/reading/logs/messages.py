"""What every kind of log is turned into."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lm.data.config import DataConfig

NOTICES = "Left out notices"
MEDIA = "Left out messages that are only media, or empty"
BOTS = "Without data.bots=true, lm leaves out messages by bots"


class Message(NamedTuple):
    speaker: str
    text: str
    time: Any = None  # as the log has it
    channel: Hashable = None  # None is the file's own
    has_attachment: bool = False
    person: tuple[str, object] | None = None  # the program, and the speaker's id in it
    is_bot: bool = False


class LeftOut(NamedTuple):
    what: str  # opens the warning
    text: Any = None


Entry = Message | LeftOut
Entries = Iterator[tuple[int, Entry]]  # each after the number of its line or row


@dataclass
class LogFile:
    """What an adapter can know beside one row."""

    path: Path
    config: DataConfig
    edition: int  # of the reader
    json_at: Callable[[Path], Any]  # the content of another file of the export, or None; * stands for its folder
    names: dict[str, str]  # by the ids that mentions use; all files add to it
    header: dict[str, Any] = field(default_factory=dict)  # the fields before the list that the row is in
