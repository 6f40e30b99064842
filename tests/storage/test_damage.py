"""Each stored file is damaged in turn. Every command then gives its usual answer, or names the file.

Each file gets one kind of damage, drawn from a seed. LM_DAMAGE=all gives each file every kind.
"""

import io
import json
import os
import random
import shutil
import signal
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
from helpers import SMALL, run_in_this_process, runs_in

from lm import cli, train
from lm.config.command import Command
from lm.errors import UserError
from lm.storage.folder import RunFolder
from lm.storage.model_folder import find_model
from lm.storage.records import Failure
from lm.training.recorder import Recorder

DAMAGE = {
    "emptied": lambda path, _: path.write_bytes(b""),
    "truncated": lambda path, rng: os.truncate(path, int(rng.uniform(0.1, 0.9) * path.stat().st_size)),
    "zeroed": lambda path, _: path.write_bytes(bytes(path.stat().st_size)),
    "deleted": lambda path, _: shutil.rmtree(path) if path.is_dir() else path.unlink(),
}
FINISHED, DIVERGED, STOPPED = "0.01", "1e30", "0.02"
THOROUGH = os.environ.get("LM_DAMAGE") == "all"
SWEEP = Path("runs/default")


def outcome(main, *words):
    """The exit status, and all that was printed. A traceback fails the test."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        try:
            main(list(map(str, words)))
        except SystemExit as exit:
            return exit.code, printed.getvalue()
    return 0, printed.getvalue()


def read_sweep_once(patch):
    """Its words name no stored file, and Hydra would take half of the time."""
    requests, request = {}, Command.sweep

    def remembered(command):
        if not (command.multirun and command.text in requests):
            requests[command.text] = request(command)
        return requests[command.text]

    patch.setattr(Command, "sweep", remembered)


class Scene:
    """A sweep of three runs: one finished, one diverged and one stopped halfway."""

    def __init__(self, text_folder, monkeypatch):
        self.words = *SMALL, f"data.path={text_folder}", "train.steps=4", "train.eval_every=2", "data.val_fraction=0.02"
        step_end = Recorder.on_train_batch_end

        def stopping(recorder, *given):
            if (recorder.job.config.optim.lr, recorder.module.steps_done) == (float(STOPPED), 2):
                signal.raise_signal(signal.SIGINT)
            step_end(recorder, *given)

        with monkeypatch.context() as patch:
            patch.setattr(Recorder, "on_train_batch_end", stopping)
            assert outcome(train.main, *self.sweep)[0] == 130
        runs = {run.status(): run.path for run in runs_in(SWEEP)}
        self.finished, self.diverged, self.stopped = runs["finished"], runs["diverged"], runs["unfinished"]

    @property
    def sweep(self):
        return "-m", *self.words, f"optim.lr={FINISHED},{DIVERGED},{STOPPED}"

    def answers(self, damaged):
        """For each command that reads the file: what it printed, and its answer if it gave one."""
        for main, words, answer in self._commands(damaged):
            status, printed = outcome(main, *words)
            yield " ".join(map(str, words[:2])), printed, answer(printed) if status == 0 else None

    def _commands(self, damaged):
        if damaged is None or damaged.parent.name in ("model", "checkpoints") or damaged.parent == self.finished:
            for model in self.finished, RunFolder(self.finished).checkpoint("best"):
                yield cli.main, ("eval", model, "--json"), lambda printed: printed.splitlines()[-1]
            yield cli.main, ("generate", self.finished, "--seed", 0, "--max-new-tokens", 4), str
        yield cli.main, ("report", SWEEP), self._verdicts
        if damaged is None or self.stopped in damaged.parents:
            shutil.copytree(self.stopped, "moved")
            yield train.main, (f"run.resume={Path('moved')}",), lambda _: self._weights(Path("moved"))
        yield train.main, self.sweep, lambda _: (self._verdicts(), *map(self._weights, (self.finished, self.stopped)))

    def _verdicts(self, _=None):
        report = json.loads((SWEEP / "report.json").read_text())
        return sorted((arm["val_bpb"] or 0, arm["diverged"]) for arm in report["arms"])

    def _weights(self, run):
        return (run / "model/model.safetensors").read_bytes(), RunFolder(run).result().val_bpb


@pytest.fixture(scope="module")
def scene(text_folder, tmp_path_factory):
    home = tmp_path_factory.mktemp("damage")
    (home / "work").mkdir()
    with pytest.MonkeyPatch.context() as patch, chdir(home / "work"):
        patch.setenv("LM_CACHE", str(home / "work/cache"))
        patch.setattr("lm.launch.running.processes.run_in_worker", run_in_this_process)
        patch.setattr("lm.train.start_worker", lambda: None)
        patch.setattr("lm.launch.running.progress.WATCH_SECONDS", 0.01)
        patch.setattr("lm.training.fit.TIMED_TOKENS", 4)
        patch.setattr("lm.launch.single_run.show_sample_and_next_steps", lambda _: None)
        patch.setattr("lm.reporting.plots.figures._figures", lambda _: ())
        read_sweep_once(patch)
        scene = Scene(text_folder, patch)
        outcome(cli.main, "report", SWEEP)
        shutil.copytree(".", "../pristine")
        scene.usual = {name: answer for name, _, answer in scene.answers(None)}
        assert all(scene.usual.values())
        yield scene


def restore():
    for path in Path().iterdir():
        shutil.rmtree(path)
    shutil.copytree("../pristine", ".", dirs_exist_ok=True)


def files_of(scene, part):
    if part == "sweep":
        return [SWEEP / name for name in ("sweep.json", "report.json", "confirm.yaml")]
    if part == "diverged":
        return [scene.diverged / "failure.json"]
    return list((Path("cache") if part == "cache" else getattr(scene, part)).rglob("*"))


@pytest.mark.parametrize("part", ["finished", "stopped", "diverged", "sweep", "cache"])
def test_every_command_recovers_or_names_the_file(scene, part):
    restore()
    rng, faults = random.Random(part), []
    for path in sorted(path for path in files_of(scene, part) if path.is_dir() or path.stat().st_size):
        kinds = ["deleted"] if (Path("../pristine") / path).is_dir() else list(DAMAGE)
        for kind in kinds if THOROUGH else [rng.choice(kinds)]:
            restore()
            DAMAGE[kind](path, rng)
            for command, printed, answer in scene.answers(path):
                # A run that has lost how it ended cannot be told from one that has not ended.
                unended = kind == "deleted" and "unfinished" in printed
                if (
                    answer != scene.usual[command]
                    and str(path.relative_to(path.parents[1])).replace(scene.stopped.name, "") not in printed
                    and not unended
                ):
                    faults.append(f"{path} {kind}: {command} said {printed[-300:]!r}")
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("name", "kind"), [("result.json", "emptied"), ("result.json", "deleted"), ("model", "deleted")]
)
def test_a_lost_result_or_model_is_made_again_from_the_checkpoint(scene, name, kind):
    restore()
    DAMAGE[kind](scene.finished / name, None)
    assert list(scene.answers(SWEEP))[-1][2] == scene.usual[" ".join(scene.sweep[:2])]


def test_an_emptied_failure_is_tried_again(scene):
    restore()
    DAMAGE["emptied"](scene.diverged / "failure.json", None)
    assert outcome(train.main, *scene.sweep)[0] == 0
    assert RunFolder(scene.diverged).status() == "diverged"


def test_a_run_is_never_trained_again_over_its_only_weights(scene):
    restore()
    shutil.rmtree(scene.finished / "checkpoints")
    (scene.finished / "result.json").write_text("")
    status, printed = outcome(train.main, *scene.sweep)
    assert (status, "result.json is damaged" in printed) == (1, True)


def test_a_newer_result_is_not_taken_for_damage(scene):
    restore()
    (scene.finished / "result.json").write_text('{"format_version": 99}')
    assert "Upgrade lm" in outcome(train.main, *scene.sweep)[1]


@pytest.mark.parametrize("name", ["result.json", "manifest.json", "../sweep.json"])
def test_no_field_that_is_null_or_of_another_type_gives_a_traceback(scene, name):
    restore()
    path = scene.finished / name
    content, rng = json.loads(path.read_text()), random.Random(0)
    for key in content if THOROUGH else [*rng.sample(list(content), 3), *{"val_bpb"} & {*content}]:
        path.write_text(json.dumps(content | {key: None if key == "val_bpb" else rng.choice([None, "x", [1], {}])}))
        printed = outcome(cli.main, "report", SWEEP)[1]
        assert key != "val_bpb" or "result.json is damaged: 'val_bpb' is null" in " ".join(printed.split())


@pytest.mark.parametrize("row", ["{}", "null", '{"step": 9, "val/bpb": "x"}'])
def test_a_row_that_is_no_row_is_named_with_its_line(scene, row):
    restore()
    for run in scene.finished, scene.stopped:
        (run / "metrics.jsonl").write_text(f"{row}\n{(run / 'metrics.jsonl').read_text()}")
    assert "metrics.jsonl is damaged" in " ".join(outcome(cli.main, "report", SWEEP)[1].split())
    assert "Remove its line 1" in outcome(train.main, *scene.sweep)[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"vocab_size": None}, "'vocab_size' is null"),
        ({"provenance": [1]}, "'provenance' is not valid"),
        ({"model": {"newer_key": 1}}, "newer_key.*upgrade lm"),
        ({"model": {"n_layers": 0}}, "model.n_layers=0"),
        ({"ideas": {"mine": {"options": {}}}}, "it lacks 'ideas.mine.built_in'"),
    ],
)
def test_a_damaged_model_is_named_with_its_field(scene, change, message):
    restore()
    path = scene.finished / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=f"config.json is damaged: .*{message}"):
        find_model(scene.finished)


def test_a_record_keeps_half_a_character(tmp_path):
    """Python reads a file name that is not UTF-8 in that way."""
    failure = Failure(diverged=False, step=None, message="Cannot read caf\udce9.txt")
    RunFolder(tmp_path).write(failure)
    assert RunFolder(tmp_path).failure() == failure


def test_a_plain_file_has_no_result(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert not RunFolder(tmp_path / "notes.txt").has_result()
