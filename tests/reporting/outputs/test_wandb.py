"""The summary run in real offline files, and the dashboard against a stand-in server on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from wandb_files import metric_names, panel_inputs, read_offline_runs

from lm.launch.wandb_summary import log_summary
from lm.reporting import analyse
from lm.reporting.outputs.wandb_dashboard import build_workspace, outline
from lm.schema import WandbConfig
from lm.storage import metrics

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")

COMMAND = """
import argparse, sys
from lm.commands import dashboard
from lm.errors import UserError
parser = argparse.ArgumentParser()
dashboard.add_arguments(parser)
try:
    dashboard.run(parser.parse_args())
except UserError as error:
    sys.exit(f"Error: {error}")
"""


class GraphQL(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if b"upsertView" in body:
            self.server.saved.append(json.loads(body)["variables"])
        viewer = {"id": "1", "entity": "me", "username": "me", "teams": {"edges": []}}
        view = {"id": "1", "name": "nw-abc-v"}
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": {"viewer": viewer, "upsertView": {"view": view}}}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), GraphQL) as server:
        server.saved, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def config_names(workspace):
    return {name for section in workspace.sections for panel in section.panels for name in panel_inputs(panel)[1]}


def dashboard(server, folder, logged_in=True):
    home = str(folder.parent)
    environment = {"PATH": os.environ["PATH"], "HOME": home, "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}"}
    environment |= {"WANDB_API_KEY": "0" * 40} if logged_in else {}
    command = [sys.executable, "-c", COMMAND, folder]
    return subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, stdin=subprocess.DEVNULL)


@pytest.mark.integration
def test_the_summary_run_holds_the_tables_and_plots(lab, capfd, monkeypatch):
    home = lab.folder.with_name("home")
    for name in "HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(home))
    report = analyse(lab.rates(tuned=["optim.lr"]))
    log_summary(report, WandbConfig(mode="disabled"))
    log_summary(report, WandbConfig(mode="offline"))
    assert capfd.readouterr() == ("", "")

    assert not [file for file in home.rglob("*") if file.is_file()]
    (run,) = read_offline_runs(lab.folder)
    assert (run.group, run.job_type, run.exit_code) == ("sweep", "report", 0)
    assert run.summary["answer"] == "model.qk_norm=true helps."
    files = run.path.parent / "files"
    assert "helps" in json.loads((files / run.summary["report/effects"]["path"]).read_text())["data"][0]
    for plot in "effects", "curves", "tuning", "cost":
        assert (files / run.summary[f"report/{plot}_plot"]["path"]).read_bytes().startswith(b"\x89PNG")


def test_panels_name_only_metrics_that_every_device_logs(lab):
    workspace = build_workspace(lab.toggles(seeds=[0]))
    logged = {value for name, value in vars(metrics).items() if name.isupper()} - {metrics.MFU}
    assert {metrics.VAL_BPB, metrics.GRAD_NORM, metrics.TOKENS_PER_SECOND} <= metric_names(workspace) <= logged
    factors = {"factors.model_ple", "factors.model_qk_norm", "factors.model_dropout"}
    assert config_names(workspace) == factors | {"arm", "seed"}
    assert "Stability: Gradient norm; Largest attention logit" in outline(workspace)


def test_without_a_sweep_the_factors_are_config_keys(lab):
    assert config_names(build_workspace()) == {"arm", "seed"}
    assert config_names(build_workspace(lab.rates(record=False))) == {"arm", "seed", "model.qk_norm", "optim.lr"}


@pytest.mark.integration
def test_the_dashboard_is_saved_for_the_sweeps_runs(lab, server):
    lab.folder = lab.folder.with_name("it's lr=1 実験 🧪")
    done = dashboard(server, lab.toggles(seeds=[0]))
    assert done.returncode == 0, done.stderr
    assert "/me/lm?nw=abc" in done.stdout
    (saved,) = server.saved
    spec = json.loads(saved["spec"])["section"]
    assert lab.folder.name in json.dumps(spec["runSets"][0]["filters"], ensure_ascii=False)
    assert [part["name"] for part in spec["panelBankConfig"]["sections"]] == [
        "Quality",
        "Stability",
        "Speed",
        "Factors",
    ]


@pytest.mark.parametrize(("logged_in", "message"), [(False, "You are not logged in"), (True, "W&B did not save")])
@pytest.mark.integration
def test_a_dashboard_that_cannot_be_saved_gives_one_message(lab, server, logged_in, message):
    server.status = 401
    done = dashboard(server, lab.toggles(seeds=[0]), logged_in)
    assert done.stderr.startswith(f"Error: {message}")
    assert not server.saved
