"""Write ja_chat.jsonl, the Japanese text of docs/methods/results.md, from a clone of RealPersonaChat.

    git clone https://github.com/nu-dialogue/real-persona-chat
    git -C real-persona-chat checkout 28d0b6b
    python examples/ja_chat.py real-persona-chat

RealPersonaChat is by Yamashita et al. (2023), under CC BY-SA 4.0. Do not identify or imitate its speakers.
"""

import json
import re
import sys
from itertools import cycle
from pathlib import Path

DIALOGUES = 2836  # 6.0 MB of text
HIDDEN_NAME = re.compile(r"<[A-Z]{2}>|\uff0a\uff0a")  # such dialogues are left out

chats = []
for file in sorted(Path(sys.argv[1], "real_persona_chat", "dialogues").iterdir()):
    turns = json.loads(file.read_text(encoding="utf-8"))["utterances"]
    if not any(HIDDEN_NAME.search(turn["text"]) for turn in turns):
        roles = cycle(["user", "assistant"])
        chats.append({"messages": [{"role": next(roles), "content": turn["text"]} for turn in turns]})

with Path("ja_chat.jsonl").open("w", encoding="utf-8") as out:
    for chat in chats[:DIALOGUES]:
        print(json.dumps(chat, ensure_ascii=False), file=out)
