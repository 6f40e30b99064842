"""A stored config means what it meant, holds no credential, and follows a moved project."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from helpers import config_of, job_of, train

import lm
from lm import cli
from lm.config.settings import KEYS
from lm.storage.folder import defaults_by_version
from lm.train import main

FORMATS = Path(__file__).parents[1] / "formats"
SECRET = "s3cr3tXYZ"


def test_every_key_has_a_stored_default():
    assert sorted(key for defaults in defaults_by_version().values() for key in defaults) == sorted(KEYS)


@pytest.mark.parametrize("way", ["run.resume=old", "--config old", "--config copy.yaml", "experiment=old/config.yaml"])
def test_a_key_that_an_old_config_lacks_is_not_at_todays_default(way, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FORMATS / "v1" / "sweep" / "stopped", "old")
    shutil.copy("old/config.yaml", "copy.yaml")
    main([*way.split(), "--cfg", "job"])
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["data"]["hold_out_by"], shown["tokenizer"]["add_roles"]) == ("position", False)


def test_a_config_written_by_hand_gets_todays_defaults(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("data: {path: a.txt}")
    main(["--config", str(tmp_path / "mine.yaml"), "--cfg", "job", "-p", "data.hold_out_by"])
    assert capsys.readouterr().out == "null\n"


def test_a_moved_project_finds_its_text(small, text_folder, tmp_path, monkeypatch):
    shutil.copytree(text_folder, "project/text")
    monkeypatch.chdir("project")
    run = train(*small, "data.path=text/*.txt", "train.steps=2")
    monkeypatch.chdir(shutil.move(tmp_path / "project", tmp_path / "moved"))
    assert config_of(f"run.resume={run.path}").data.path == str(tmp_path / "moved/text/*.txt")
    cli.main(["eval", str(run.path)])


@pytest.fixture
def address(text_folder, monkeypatch):
    """Of a server that gives the text only for the secret."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if SECRET in self.path or self.headers["Authorization"] == "Basic bWU6cHc=" else 403)
            self.end_headers()
            self.wfile.write(b"".join(file.read_bytes() for file in sorted(text_folder.glob("*.txt"))[:9]))

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_no_file_holds_a_credential_and_no_shared_one_a_private_path(small, address, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LM_CACHE", str(tmp_path / "cache"))
    Path("mine.py").write_text(
        "from lightning.pytorch.loggers import CSVLogger\n\n"
        "def make(save_dir, api_key):\n"
        f"    assert api_key == {SECRET[:3]!r} + {SECRET[3:]!r}\n"
        "    return CSVLogger(save_dir)\n"
    )
    logger = "plugins=mine.py", "loggers.mine._target_=mine.make", f"loggers.mine.api_key={SECRET}"
    url = f"http://{address}/bot123:{SECRET}/{SECRET}.txt?token={SECRET}"
    words = *small, f"data.path={url}", "tokenizer.vocab_size=320", "wandb.mode=offline"
    run = train(*words, *logger, "train.steps=2")
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert [file for file in files if SECRET.encode() in bytes(file) + file.read_bytes()] == []
    shared = [
        file for file in files if file.suffix == ".wandb" or file.name == "hparams.yaml" or run.model in file.parents
    ]
    assert len(shared) > 1
    assert [file for file in shared if os.fsencode(tmp_path) in file.read_bytes()] == []
    with pytest.raises(SystemExit):
        main([url])
    assert SECRET not in "".join(capsys.readouterr())

    for name in [name for name in os.environ if name.startswith("LM_HIDDEN_")]:
        monkeypatch.delenv(name)
    cli.main(["eval", str(run.path)])
    shutil.rmtree("cache")
    with pytest.raises(lm.UserError, match="Give that setting again"):
        job_of(f"run.resume={run.path}")
    assert job_of(f"run.resume={run.path}", words[-3], logger[-1]).data_fingerprint == run.manifest().data_fingerprint
    assert "pw" not in job_of(*words, f"data.path=http://me:pw@{address}/a.txt").config.data.path
