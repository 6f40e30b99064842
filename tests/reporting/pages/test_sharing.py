"""What is made to be shared holds no credential and no private path, and a project can move."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from wandb_files import read_offline_runs

import lm
from lm.config.expand import expand
from lm.launch.wandb_summary import log_summary
from lm.reporting import analyse
from lm.reporting.answers import make_report
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.outputs.notebook import Results
from lm.reporting.pages.page import report_document
from lm.schema import WandbConfig
from lm.storage.folder import RunFolder
from lm.storage.records import Failure

URL = "https://example.invalid/c.txt?token=SECRET123"
TEXTS = ["/home/alice/one/text.txt", "/home/alice/two/text.txt", URL]


@pytest.fixture
def private_sweep(lab):
    """As an earlier lm stored it, with the credential in a folder's name too."""
    command = f"python -m lm.train -m {shlex.quote('data.path=' + ','.join(TEXTS))}"
    origin = {"command": command, "keys": {"plugins": ["/home/alice/it's/idea.py"]}}
    lab.sweep({"model.ple": [False, True], "data.path": TEXTS}, lambda at, _: 2, extra=lambda _: origin)
    jobs = []
    for job in lab.record.jobs:
        if job.levels["data.path"] == URL:
            name = f"path_c.txt-token-SECRET123-seed{job.seed}-{job.folder.partition('-')[0]}"
            (lab.folder / job.folder).rename(lab.folder / name)
            job = replace(job, folder=name)
        jobs.append(job)
    (lab.folder / jobs[0].folder / "result.json").unlink()
    RunFolder(lab.folder / jobs[0].folder).write(
        Failure(False, None, f"Cannot read {TEXTS[0]} or {URL}" + " at all" * 20)
    )
    (lab.folder / jobs[1].folder / "manifest.json").write_text("{")
    return lab.amend(command=command, jobs=jobs)


def assert_clean(content, folder, name):
    for private in "SECRET123", "alice", str(folder.parent):
        assert private.encode() not in content, f"{name} holds {private}"


@pytest.mark.parametrize("record", [True, False])
def test_no_file_holds_a_credential_or_a_private_path(private_sweep, record):
    if not record:
        (private_sweep / "sweep.json").unlink()
    report = make_report(private_sweep, by="data.path")
    for file in (
        *private_sweep.glob("report.*"),
        *private_sweep.glob("report-figures/*.svg"),
        private_sweep / "runs.csv",
    ):
        assert_clean(file.read_bytes(), private_sweep, file.name)
    assert "SECRET123" not in (private_sweep / "confirm.yaml").read_text()
    assert TEXTS[0] in (private_sweep / "confirm.yaml").read_text()
    assert len(expand([f"experiment={private_sweep / 'confirm.yaml'}"], training=False).axes["data.path"]) == 3

    content = json.loads((private_sweep / "report.json").read_text())
    levels = next(factor["levels"] for factor in content["factors"] if factor["name"] == "data.path")
    assert levels[:2] == ["…/text.txt", "…/text.txt (2)"]
    assert [each["difference"] for each in content["effects_by"]] == list(Results(report).effects_by.difference)


def test_a_comparison_and_a_notebook_hold_none_either(private_sweep, tmp_path):
    other = shutil.copytree(private_sweep, tmp_path / "other")
    results = lm.report(private_sweep, other, out=tmp_path / "both")
    assert TEXTS[1] in "".join(results.effects.change)
    for file in (tmp_path / "both").glob("report.*"):
        assert_clean(file.read_bytes(), private_sweep, file.name)
        assert "…/text.txt (2)" in file.read_text("utf-8")
    assert_clean(results._repr_html_().encode(), private_sweep, "the notebook")


def test_a_path_below_a_known_one_is_also_cut_to_its_last_name(lab):
    origin = {"keys": {"data.path": "/home/texts"}, "command": "python -m lm.train experiment=/home/texts/alice/x.yaml"}
    lab.sweep({"model.ple": [False, True]}, lambda *_: 2, extra=lambda _: origin, record=False)
    RunFolder(lab.folder / "run1-seed0").write(Failure(False, None, "Cannot read /home/texts/alice/a.txt"))
    (lab.folder / "run1-seed0" / "result.json").unlink()
    make_report(lab.folder)
    markdown = (lab.folder / "report.md").read_bytes()
    assert_clean(markdown, lab.folder, "report.md")
    assert "…/a.txt".encode() in markdown
    assert "…/x.yaml".encode() in markdown


@pytest.mark.integration
def test_the_summary_run_holds_none_either(private_sweep):
    log_summary(analyse(private_sweep), WandbConfig(mode="offline"))
    (run,) = read_offline_runs(private_sweep)
    tables = list(run.path.parent.rglob("*.table.json"))
    assert tables
    for file in run.path, *tables:
        assert_clean(file.read_bytes(), private_sweep, file.name)


def test_the_commands_and_the_confirmation_hold_in_a_moved_project(lab, tmp_path, monkeypatch):
    project = tmp_path / "project"
    project.mkdir()
    monkeypatch.chdir(project)
    for name in "a.txt", "words":
        Path(name).write_text("text")
    Path("mine.py").write_text("import lm\n@lm.idea\ndef mine(model): pass\n")
    lab.folder = project / "runs" / "sweep"
    texts = [str(project / name) for name in ("a.txt", "words")]
    own = {"keys": {"plugins": [str(project / "mine.py")], "ideas.mine": True}, "folder": str(lab.folder / "run")}
    report = analyse(lab.sweep({"model.ple": [False, True], "data.path": texts}, lambda *_: 2, extra=lambda _: own))
    write_confirmation(report, lab.folder)
    page = report_document(report)

    moved = shutil.move(project, tmp_path / "moved")
    monkeypatch.chdir(moved)
    _, _, model, _, plugin, *_ = shlex.split(page.fields["winner"]["command"])
    assert (RunFolder(Path(model)).exists(), plugin) == (True, "mine.py")
    cells = expand(shlex.split(page.fields["confirm_command"])[-1:]).specs
    assert {cell.config.data.path for cell in cells} == {str(moved / name) for name in ("a.txt", "words")}


def test_an_arm_keeps_its_name_in_the_report_and_in_the_confirmation(lab):
    sets = {"off": {}, "w/ ple": {"model.ple": True}, "lr/2": {"optim.lr": 0.01}, "/v1.5": {"model.d_ff": 64}}
    report = analyse(lab.sweep({"arm": list(sets)}, lambda *_: 2, sets=sets))
    assert [arm.label for arm in report.arms.values()] == list(sets)
    write_confirmation(report, lab.folder)
    assert expand([f"experiment={lab.folder / 'confirm.yaml'}"]).axes == {"arm": list(sets)}
