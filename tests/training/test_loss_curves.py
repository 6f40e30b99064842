"""Training still computes what it did at commit 16f3599, which wrote loss_curves.json. Never write it again."""

import json
from pathlib import Path

import pytest
from helpers import train

STORED = json.loads(Path(__file__).with_name("loss_curves.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("settings", STORED["curves"])
def test_the_stored_curve_holds(small, settings):
    rows = train(
        *small, "data.hold_out_by=position", "train.eval_every=null", *STORED["shared"].split(), *settings.split()
    ).metrics()
    for column, expected in STORED["curves"][settings].items():
        # Other CPU kernels move these by 2e-6.
        assert [row[column] for row in rows if column in row] == pytest.approx(expected, abs=1e-4), column
