"""One table in a file, figures for a column, and the difference over training."""

import re

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy.stats import ttest_rel

from lm.cli import main
from lm.reporting import analyse
from lm.reporting.plots import figures
from lm.reporting.plots.canvas import plot_style
from lm.reporting.plots.figures import difference_curve
from lm.storage import metrics


@pytest.fixture
def report(lab, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(figures, "_figures", lambda _: ())
    lab.toggles()
    return lambda flags: main(["report", str(lab.folder), *flags.split()])


def test_one_table_goes_to_a_file_with_its_label(report, lab, tmp_path):
    report("--table arms --to paper/t.tex")
    report("--table effects --to paper/t.tex --label tab:ple")
    lines = (tmp_path / "paper/t.tex").read_text().splitlines()
    assert lines[-3].startswith(r"\caption{Effects.")
    assert lines[-2:] == [r"\label{tab:ple}", r"\end{table*}"]
    assert sum(line.startswith(r"\begin{tabular}") for line in lines) == 1
    [row] = (line.split(" & ") for line in lines if line.startswith("model.ple"))
    assert row[2:4] == ["helps", f"$-${-analyse(lab.folder).effects[0].estimate.difference:.4f}"]
    report("--table arms --to t.md")
    assert MarkdownIt().enable("table").render((tmp_path / "t.md").read_text()).count("<tr>") == 1 + 8


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--table effect --to t.tex", "one of effects, arms"),
        ("--table effects", "both --table and --to"),
        ("--label tab:x", "both --table and --to"),
        ("--table effects --to t.doc", ".tex or .md"),
        ("--table effects --to t.md --label tab:x", "is for LaTeX"),
        (r"--table effects --to t.tex --label a}\input{b", "is not valid"),
        ("--table effects --to paper.tex", "lm did not write paper.tex"),
    ],
)
def test_a_table_that_cannot_be_written_gets_one_message(report, tmp_path, capsys, flags, expected):
    (tmp_path / "paper.tex").write_text("mine")
    with pytest.raises(SystemExit, match="1"):
        report(flags)
    [line] = capsys.readouterr().err.splitlines()
    assert expected in line
    assert [file.read_text() for file in tmp_path.glob("*.*")] == ["mine"]


def test_figures_fit_a_column_with_nothing_cut_off(lab):
    report = analyse(lab.toggles())
    with plot_style(column=True):
        for *_, drawn in figures._figures(report):
            figure = drawn.figure
            canvas = FigureCanvasAgg(figure)
            canvas.draw()
            ink = figure.get_tightbbox(canvas.get_renderer())
            assert 0 <= ink.x0 < ink.x1 <= 3.3
            assert 0 <= ink.y0 < ink.y1 <= figure.get_figheight() < 9
    lab.folder /= "one"
    lab.run(2.0)
    pdf = figures.draw_plots(analyse(lab.folder), "pdf")["curves"].images["pdf"]
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == pytest.approx(3.3 * 72)


def test_the_curve_is_a_paired_t_interval_at_each_validation(lab):
    scores = np.random.default_rng(0).normal(2, 0.1, (2, 4, 3))  # arm, seed, validation
    for ple, seed in np.ndindex(2, 4):
        run = lab.run(scores[ple, seed, -1], seed, {"model.ple": bool(ple)})
        rows = enumerate(scores[ple, seed], start=1)
        run.write_metrics([{"step": n, metrics.TOKENS: n, metrics.SECONDS: n, metrics.VAL_BPB: b} for n, b in rows])
    lab.run(9, 4)  # it has no partner
    report = analyse(lab.folder)
    curve = difference_curve(report, report.effects[0])
    assert list(curve) == pytest.approx([100 / 3, 200 / 3, 100])
    expected = np.transpose(ttest_rel(scores[1], scores[0]).confidence_interval())
    assert np.array([(point.low, point.high) for point in curve.values()]) == pytest.approx(expected)


def test_the_curve_ends_at_the_effect_also_where_runs_differ_in_length_or_are_lost(lab):
    axes = {"model.ple": [False, True], "train.steps": [200, 400]}
    lab.sweep(axes, lambda at, seed: "diverged" if seed == 1 and all(at.values()) and at["train.steps"] > 200 else 2)
    report = analyse(lab.folder)
    for effect in report.effects:
        curve = difference_curve(report, effect)
        last, found = curve[100], effect.estimate
        assert (last.difference, *last.sample) == pytest.approx((found.difference, *found.sample))
    (lab.folder / "run1-seed0" / "metrics.jsonl").write_text("damaged\n")
    report = analyse(lab.folder)
    assert difference_curve(report, report.effects[0]) == {}
