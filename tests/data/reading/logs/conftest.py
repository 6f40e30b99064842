import pytest

from lm.data.config import DataConfig
from lm.data.reading.passages import by_document
from lm.data.reading.reader import Reader
from lm.data.reading.sources import find_source
from lm.data.split import survey


class Reading:
    def __init__(self, path, **settings):
        path = [*map(str, path)] if isinstance(path, list) else str(path)
        reader = Reader(find_source("data.path", path), DataConfig(**settings))
        survey(reader)
        self.chats = [[(turn.role, turn.text) for turn in chat] for chat in by_document(reader.passages(""))]
        self.turns = [turn for chat in self.chats for turn in chat]
        self.texts = [[text for _, text in chat] for chat in self.chats]
        self.warnings = " ".join(reader.warnings)
        self.notes = " ".join(reader.logs.notes)


@pytest.fixture
def read():
    return Reading
