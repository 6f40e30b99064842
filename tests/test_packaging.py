import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import job_of

ROOT = Path(__file__).parents[1]
SCRIPT = """
import sys
assert "site" in sys.modules["lm"].__file__
run = lm.fit("experiment=shakespeare", "ideas.softcap=true", *sys.argv[1:])
report = lm.sweep(*sys.argv[1:], "ideas.scaled_attention=false,true", "seed=0")
print(run.folder.parent.name, report.effects.factor[0])
"""


@pytest.mark.integration
def test_a_wheel_holds_only_lm_and_runs_the_readmes_idea_from_a_script_with_no_guard(small, tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info/" not in name} == {"lm"}
        wheel.extractall(tmp_path / "site")
    idea = (ROOT / "README.md").read_text(encoding="utf-8").split("```python")[1].split("```")[0]
    Path("scaled.py").write_text(idea)
    Path("script.py").write_text(idea + SCRIPT)
    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run([sys.executable, "script.py", *small], env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("shakespeare ideas.scaled_attention\n"), done.stderr
    assert job_of(*small, "plugins=scaled.py", "ideas.scaled_attention=true").folder.status() == "finished"
