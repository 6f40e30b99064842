import json

import pytest


@pytest.fixture
def chats(tmp_path):
    turns = [[("user", f"the cat {number}"), ("assistant", "likes bread")] for number in range(40)]
    rows = [{"messages": [{"role": role, "content": text} for role, text in chat]} for chat in turns]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"data.path={tmp_path / 'chats.jsonl'}"
