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
