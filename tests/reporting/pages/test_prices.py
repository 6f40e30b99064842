"""A price in time comes only from steps that were timed in turns."""

import pytest

from lm.reporting import analyse
from lm.reporting.pages.headline import price
from lm.reporting.pages.page import report_document
from lm.reporting.plots.figures import draw_plots
from lm.storage.sweep_record import Timing

BUSY = {"train_seconds": 90, "tokens_per_second": 4000, "decode_tokens_per_second": 300}
QUICK = Timing(0.1, 0.01, "plain", "monday")


def sweep(lab, timings, keys=None):
    """The machine was busy while the baseline ran."""

    def extra(at):
        return {"timing": timings[at["model.ple"]], "result": {} if at["model.ple"] else BUSY, "keys": keys or {}}

    return lab.sweep({"model.ple": [False, True]}, lambda at, _: 2 - 0.03 * at["model.ple"], extra=extra)


@pytest.mark.parametrize("other", [None, Timing(0.125, 0.01, "ple", "tuesday")], ids=["untimed", "timed apart"])
def test_the_machines_load_is_no_price(lab, other):
    sweep(lab, [other and QUICK, other])
    report = analyse(
        lab.ladder({"model.ple": False}, lambda steps: 2.2 - steps / 1000, (0.5, 2), timing=other and QUICK)
    )
    page = report_document(report)
    assert price(report, report.effects[0]) == "parameters +60%"
    assert "the time" not in page.remarks[1]
    assert [title for title in page.tables["costs"].columns if "econds" in title] == ["Clock seconds"]
    assert not any("tok/s" in title for title in page.tables["costs"].columns)
    assert not any(b"seconds" in plot.images["svg"] for plot in draw_plots(report, "svg").values())
    assert any("not timed together" in caution for caution in page.cautions) == bool(other)
    base, changed = page.content["arms"]
    assert (base["seconds"], changed["speedup_seconds"]) == (90, None)
    assert set(base["by_the_clock"]) == {"seconds", "tokens_per_second", "decode_tokens_per_second"}


@pytest.mark.parametrize(("error", "speed"), [(0.01, ", training speed -20%"), (0.3, "")])
def test_steps_timed_in_turns_are_a_price_if_they_stand_out(lab, error, speed):
    report = analyse(sweep(lab, [QUICK, Timing(0.125, error, "ple", "monday")]))
    assert price(report, report.effects[0]) == f"parameters +60%{speed}"
    arms = report_document(report).content["arms"]
    assert [(arm["seconds"], arm["tokens_per_second"]) for arm in arms] == [(20, 20480), (25, 16384)]
    assert arms[0]["by_the_clock"] == ["decode_tokens_per_second"]


@pytest.mark.parametrize(("scale", "verdict"), [("monday", "helps"), ("tuesday", "cannot tell")])
def test_minutes_are_equal_only_where_they_were_timed_in_turns(lab, scale, verdict):
    folder = sweep(lab, [QUICK, Timing(0.1, 0.01, "ple", scale)], {"train.steps": None, "train.minutes": 1})
    assert analyse(folder).effects[0].verdict == verdict
