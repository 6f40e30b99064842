"""--config RUN/config.yaml gives the same weights, or refuses."""

import re
import shutil
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import pytest
from helpers import runs_in, same_weights, train, weights_of
from safetensors.torch import save_file

from lm.config.command import parse
from lm.errors import UserError
from lm.launch.planning.plan import Plan
from lm.train import main

PLUGIN = """\
import lm


@lm.schedule
def mine(progress):
    return 1 - 0.5 * progress
"""


def repeat(run, *words):
    return Plan(parse(["-m", "--config", str(run.path / "config.yaml"), "run.name=again", *words]).sweep(), "").jobs


def test_a_changed_text_or_plug_in_is_refused_and_the_runs_own_copy_repeats_it(small, text_folder):
    shutil.copytree(text_folder, "text")
    Path("mine.py").write_text(PLUGIN)
    run = train(*small, "data.path=text", "plugins=mine.py", "optim.schedule=mine")

    Path("mine.py").write_text(PLUGIN.replace("0.5", "0.9"))
    with pytest.raises(UserError, match=r"The code of schedules\.mine is not") as refusal:
        repeat(run, "seed=1")
    [own_copy] = re.findall(r"plugins=\S+", str(refusal.value))
    assert repeat(run, "plugins=mine.py")[0].id != run.manifest().id

    assert repeat(run, own_copy, "tokenizer.type=char")
    Path("text/0.txt").write_text("Another text under the same name.")
    for words in [], ["tokenizer.type=char"], ["data.val_fraction=0.2"]:
        with pytest.raises(UserError, match=r"data\.path=\S+/text is not what .* was trained on"):
            repeat(run, own_copy, *words)
    assert repeat(run, own_copy, "data.path=text")[0].id != run.manifest().id

    main(["--config", str(run.path), "run.name=again", own_copy, f"data.path={text_folder}"])
    assert same_weights(run, *runs_in("runs/again"))


def test_a_url_that_is_given_again_must_have_the_same_text(small, text_folder, monkeypatch):
    shutil.copytree(text_folder, "served")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served")) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"data.path=http://127.0.0.1:{server.server_port}/0.txt"
        run = train(*small, url, "train.steps=2")
        assert repeat(run, url)[0].id == run.manifest().id
        Path("served/0.txt").write_text(Path("served/1.txt").read_text())
        monkeypatch.setenv("LM_CACHE", str(Path("another cache").absolute()))
        with pytest.raises(UserError, match=r"is not what .* was trained on"):
            repeat(run, url)
        server.shutdown()


def test_other_starting_weights_are_refused(small, trained_run):
    shutil.copytree(trained_run.path, "parent")
    run = train(*small, "train.init_from=parent", "train.steps=2")
    assert repeat(run)[0].id == run.manifest().id
    save_file({name: 2 * weight for name, weight in weights_of(run).items()}, "parent/model/model.safetensors")
    with pytest.raises(UserError, match=r"The weights in \S+/parent are not those"):
        repeat(run)
