import os
import subprocess
import sys
import zipfile
from pathlib import Path

from helpers import runs_in

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_only_lm_and_trains_from_another_folder(small, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name} == {"lm"}
        wheel.extractall(tmp_path / "site")
    script = "import lm.train, lm.config; assert 'site' in lm.config.bundled('conf').parts; lm.train.main()"
    command = [sys.executable, "-c", script, "experiment=shakespeare", *small]
    subprocess.run(command, env={**os.environ, "PYTHONPATH": str(tmp_path / "site")}, check=True)
    assert [run.status() for run in runs_in("runs/shakespeare")] == ["finished"]
