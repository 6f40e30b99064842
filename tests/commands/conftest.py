import itertools
import json
import random

import pytest
from helpers import SMALL, train

from lm.cli import main


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="session")
def shop_run(tmp_path_factory):
    """The speaker that is trained greets first, and the masked one asks."""
    folder = tmp_path_factory.mktemp("shop")
    orders = list(itertools.product(["door", "fence", "boat"], ["green", "grey"])) * 10
    random.Random(0).shuffle(orders)
    with (folder / "chats.jsonl").open("w") as file:
        for number, (thing, colour) in enumerate(orders):
            turns = [
                ("Bramblebot", f"Welcome, {number}."),
                ("Orsolya", f"Paint the {thing} {colour}."),
                ("Bramblebot", f"The {thing} is {colour} now."),
            ]
            print(json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]}), file=file)
    settings = f"data.path={folder / 'chats.jsonl'}", f"run.root={folder}", "loss.ignore_roles=[Orsolya]"
    return train(*SMALL, *settings, "train.steps=150", "train.log_every=150", "model.context=48", "model.dropout=0")


@pytest.fixture(scope="session")
def club_run(tmp_path_factory):
    """Of a Discord export. Red speaks first and Grey, who says little, second. Blue has the most text."""
    folder = tmp_path_factory.mktemp("club")
    said = [("Red", "Hello"), ("Grey", "Hi")]
    for number in range(120):
        said += [
            ("Red", "Look"),
            ("Red", f"<@0> https://example.com/{number}"),
            ("Blue", f"That is walk {number}, yes."),
        ]
    people = {name: {"id": str(id), "name": name} for id, name in enumerate(["Blue", "Grey", "Red"])}
    rows = [
        {"id": str(n), "type": "Default", "timestamp": f"2024-03-{1 + n // 14:02}T10:{n % 14:02}:00+00:00"}
        | {"author": people[name], "content": text}
        for n, (name, text) in enumerate(said)
    ]
    export = {"guild": {"id": "1", "name": "club"}, "channel": {"id": "2", "name": "walks"}, "messages": rows}
    (folder / "walks.json").write_text(json.dumps(export))
    settings = f"data.path={folder / 'walks.json'}", f"run.root={folder}", "model.context=48", "model.dropout=0"
    return train(*SMALL, *settings, "train.steps=40", "train.log_every=40")
