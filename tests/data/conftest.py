import json
import random

import pytest

from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import prepare


@pytest.fixture(scope="session")
def prose():
    """Make text of made-up words, in which no long run recurs."""
    letters = random.Random(0)
    vocabulary = ["".join(letters.choices("etaoinshrdlu", k=letters.randint(2, 8))) for _ in range(400)]

    def make(words, seed=0):
        return " ".join(random.Random(seed).choices(vocabulary, k=words)) + "."

    return make


@pytest.fixture
def write(tmp_path):
    """Save text or bytes as they are, or a list of records as JSON Lines."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    return save


@pytest.fixture(scope="session")
def chats(prose):
    def turn(role, seed):
        return {"role": role, "content": f"{prose(seed % 20 + 1, seed)} <url> 日本語"}

    return [{"messages": [turn("user", 3 * n), turn("Dr. Ω", 3 * n + 1), turn("user", 3 * n + 2)]} for n in range(60)]


@pytest.fixture(scope="session")
def chat_corpus(chats, tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "chats.jsonl"
    path.write_text("\n".join(map(json.dumps, chats)))
    return prepare(DataConfig(path=str(path)), TokenizerConfig(vocab_size=500, symbols=["<url>", "[a b]"]))
