"""Jobs and stored runs keep their tokens. The runs in stored_runs/ are never made again.

The text of v1 to v3 is read in another way today: it has four names for two speakers, marks, tool calls and a
compressed file, or a loss_weight. Those of v2 and v3 also have a table that is now refused. v4 has a folder of exports
as the reader's third edition read them, and v5 as its fourth does.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import config_of, job_of

import lm
from lm import cli
from lm.config.expand import expand
from lm.data.reading.formats import LATEST_EDITION
from lm.launch.planning.planner import Planner
from lm.launch.running.in_process import train_here
from lm.ops import IGNORE
from lm.storage.folder import RunFolder
from lm.train import main
from lm.training.job import load_corpus, planned_corpus, training_batches


@pytest.fixture(params=["v1", "v2", "v3", "v4", "v5"])
def expected(request, tmp_path, monkeypatch):
    monkeypatch.setenv("LM_CACHE", str(tmp_path / "empty cache"))
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("stored_runs") / request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_a_stored_chat_run_is_resumed_and_scored_on_its_own_tokens(expected, capsys):
    main(["run.resume=stopped"])
    is_earlier = expected.get("edition") != LATEST_EDITION
    assert ("keeps the tokens that it started with" in capsys.readouterr().err) == is_earlier
    assert RunFolder(Path("stopped")).result().val_bpb == pytest.approx(expected["resumed_val_bpb"], abs=1e-4)

    shutil.rmtree("../empty cache")
    cli.main(["eval", "stopped/checkpoints/last.ckpt", "--json"])
    figures = json.loads(capsys.readouterr().out)
    assert (figures["tokens"], figures["bytes"]) == (expected["tokens"], expected["bytes"])
    assert figures["bpb"] == pytest.approx(expected["resumed_val_bpb"], abs=1e-4)

    fingerprint = RunFolder(Path("stopped")).manifest().data_fingerprint
    assert job_of("run.extend=stopped", "train.steps=9").data_fingerprint == fingerprint
    assert Planner().job(expand([], Path("stopped")).specs[0]).data_fingerprint == fingerprint
    assert {"user", "assistant"} <= set(lm.load("stopped").tokenizer.roles)


def test_a_stored_run_finds_its_tokens_without_a_checkpoint_but_not_in_other_text(expected):
    shutil.rmtree("stopped/checkpoints")
    assert job_of("run.resume=stopped").data_fingerprint == RunFolder(Path("stopped")).manifest().data_fingerprint
    Path("text/stray.tsv").unlink(missing_ok=True)
    Path("text/new.txt").write_text("More text.")
    with pytest.raises(lm.UserError, match="The text has changed since"):
        job_of("run.resume=stopped")


def test_a_job_trains_on_the_planned_tokens_after_its_file_is_edited(small, prose, write):
    settings = *small, "train.steps=2", f"data.path={write('a.txt', prose(500))}"
    job = job_of(*settings)
    write("a.txt", prose(500, seed=1))
    train_here(job)
    assert job.folder.manifest().data_fingerprint == job.data_fingerprint != job_of(*settings).data_fingerprint
    assert job.folder.status() == "finished"

    shutil.rmtree(Path(planned_corpus(job).train.filename).parent)
    assert planned_corpus(job).fingerprint != job.data_fingerprint


@pytest.mark.parametrize("masks", ["[user]", "[human]"])
def test_neither_questions_nor_marked_turns_are_targets(masks, small, write):
    def chat(asks, answers):
        turns = (asks, "QQQ", 1), (answers, "BBB", 0), (answers, "aaa", 1)
        return [{"role": role, "content": text, "weight": weight} for role, text, weight in turns]

    path = write("a.jsonl", [chat("user", "assistant"), chat("human", "gpt")] * 10)
    config = config_of(*small, f"data.path={path}", f"loss.ignore_roles={masks}")
    corpus = load_corpus(config)
    inputs, targets = training_batches(config, corpus).batch(0)
    assert set(corpus.tokenizer.decode(inputs.ravel())) == set("QBa")
    assert set(corpus.tokenizer.decode(targets[targets != IGNORE])) == {"a"}


def test_a_template_is_taken_as_it_was_typed():
    template = r"[INST] {a}, ${b}\n [/INST]"
    assert config_of(f"data.template={template}").data.template == template
