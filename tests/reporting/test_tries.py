"""A loop of tries: its versions, its count, and the confirmation of its winner."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lm.errors import UserError
from lm.reporting import analyse, open_arms
from lm.reporting.answers import for_sharing, make_report
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.outputs.renderers import as_html
from lm.reporting.pages.headline import answer
from lm.reporting.pages.page import report_document
from lm.storage.sweep_record import CONFIRMING_SEEDS, Question

GATE = {"ideas.gate": [False, True]}
SOURCE = """import lm

@lm.idea
def other(model):
    return {other}

@lm.idea
def gate(model):
    raise SystemExit({own})
"""


def loop(lab, gains, axes=GATE, name="ideas.gate", has_it=lambda at: at["ideas.gate"], **options):
    """One sweep for each gain, each with another version of the code, recorded as the launcher does."""
    jobs = []
    for number, gain in enumerate(gains):

        def extra(at, number=number):
            return {"definitions": {name: f"mark{number}"}, "keys": {"plugins": ["/x/gate.py"]}} if has_it(at) else {}

        lab.sweep(axes, lambda at, _, gain=gain: 2 - gain * bool(has_it(at)), extra=extra, **options)
        for job in (job for job in lab.record.jobs if has_it(job.levels)):
            (folder := lab.folder / job.folder / "plugins").mkdir()
            (folder / "gate.py").write_text(SOURCE.format(other=100 + number, own=number))
        jobs = [replace(job, edited=True) for job in jobs if has_it(job.levels)] + lab.record.jobs
    return lab.amend(jobs=jobs)


def test_every_version_is_an_arm_with_its_own_code(lab):
    report = make_report(loop(lab, [0.02, 0.09, -0.05]), planned_only=True)
    found = json.loads((lab.folder / "report.json").read_text())
    differences = {effect["level"]: effect["difference"] for effect in found["effects"]}
    assert differences == pytest.approx({"v1": -0.02, "v2": -0.09, "v3": 0.05}, abs=0.003)
    assert (found["tries"], found["exploratory"], found["best_try"]) == (3, True, {"ideas.gate": "v2"})
    assert "The best of 3 attempts is gate=v2" in found["answer"]
    assert [version["latest"] for version in found["versions"]] == [False, False, True]
    assert found["versions"][2]["diff"] == ["-    raise SystemExit(1)", "+    raise SystemExit(2)"]
    assert all("raise SystemExit(2)" in (lab.folder / name).read_text() for name in ("report.html", "report.md"))
    assert "SystemExit(1)" in Path(shlex.split(report_document(report).fields["winner"]["command"])[4]).read_text()


@pytest.mark.parametrize(
    ("axes", "name", "has_it", "names"),
    [
        ({"arm": ["off", "on"]}, "ideas.gate", lambda at: at["arm"] == "on", ["on v1", "on v2"]),
        ({"optim": ["off", "on"]}, "optim", lambda at: at["optim"] == "on", ["optim=on v1", "optim=on v2"]),
        (GATE, "file table.txt", lambda at: at["ideas.gate"], ["ideas.gate=v1", "ideas.gate=v2"]),
        ({"model.ple": [False, True]}, "ideas.gate", lambda at: True, ["model.ple=true", "code=v2"]),
    ],
)
def test_versions_stand_wherever_the_code_is_chosen(lab, axes, name, has_it, names):
    sets = {"off": {}, "on": {"optim.name": "mine"}}
    report = analyse(loop(lab, [0.02, 0.09], axes, name, has_it, sets=sets), planned_only=True)
    assert [effect.name for effect in report.effects] == names
    assert report.effects[-1].verdict == "helps"
    assert not [caution for caution in report_document(report).cautions if "differ in" in caution]


def test_a_default_that_was_edited_is_no_factor(lab):
    for seed in range(3):
        lab.run(lab.noisy(2, seed), seed)
        for start in 1, 2:
            keys = {"ideas.gate": True, "ideas.gate.start": start}
            lab.run(lab.noisy(2 - start / 10, seed), seed, keys, definitions={"ideas.gate": f"mark{start}"})
    assert [effect.verdict for effect in analyse(lab.folder).effects] == ["helps", "helps"]


def test_a_diff_is_short_inert_and_holds_no_secret(lab):
    loop(lab, [0.02, 0.09])
    lines = ['API_KEY = "hunter2"', 'auth = "hf_aB3dE5fG7hJ9kL1mN3pQ5rS7"', 'open("/home/ann/a.txt")', "# <b>\x1b[2J"]
    for job in (job for job in lab.record.jobs if job.levels["ideas.gate"] and not job.edited):
        (lab.folder / job.folder / "plugins/gate.py").write_text("\n".join(lines + ["x = 1"] * 99))
    html = as_html(for_sharing(analyse(lab.folder)))
    assert not [text for text in ("hunter2", "aB3dE5", "/home/ann", "# <b>", "\x1b") if text in html]
    assert "API_KEY" in html
    assert html.count("x = 1") < 12


def test_there_is_nothing_to_confirm_while_the_baseline_is_best(lab):
    page = report_document(report := analyse(loop(lab, [-0.02, -0.03])))
    (lab.folder / "confirm.yaml").write_text("an earlier report's")
    write_confirmation(report, lab.folder)
    assert (page.answer[-1], page.fields["confirm_command"]) == (
        "After 2 attempts, the baseline is still the best.",
        None,
    )
    assert not (lab.folder / "confirm.yaml").exists()


def test_an_added_arm_is_a_try_and_is_held_against_the_baseline_of_its_budget(lab):
    axes = {"model.d_ff": [64, 96, 128], "train.steps": [100, 200]}
    lab.sweep(axes, lambda at, _: 3 - at["train.steps"] / 200 - 0.1 * (at["model.d_ff"] == 96))
    assert not analyse(lab.folder).exploratory
    report = analyse(lab.amend(extended=["model.d_ff", "train.steps"]))
    assert report.tries == 2
    assert [arm.label for arm in report.finalists] == ["d_ff=64 steps=200", "d_ff=96 steps=200"]


def test_seed_auto_asks_for_more_seeds_of_the_latest_version_only(lab):
    assert open_arms(loop(lab, [0, 0.5], auto_seeds=True, margin=0)) == []
    lab.folder = lab.folder.with_name("other")
    assert len(open_arms(loop(lab, [0.5, 0], auto_seeds=True, margin=0))) == 2


def confirmation(lab, score, seeds=range(CONFIRMING_SEEDS)):
    """With a text for each seed."""
    axes = {"arm": ["base", "best"]}
    lab.sweep(axes, score, seeds, sets={"base": {}, "best": {"model.ple": True}})
    for job in (job for job in lab.record.jobs if job.folder != "absent"):
        manifest = lab.folder / job.folder / "manifest.json"
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"val_fingerprint": f"part{job.seed}"}))
    return lab.amend(question=Question(confirms=["a", "b"], confirmation=1))


def test_a_confirmation_cannot_be_cut_short_or_asked_another_question(lab):
    folder = confirmation(lab, lambda at, seed: "absent" if seed == 4 else 2 - 0.1 * (at["arm"] == "best"))
    page = report_document(report := analyse(folder))
    assert (report.confirmed, page.fields["confirm_command"], page.fields["winner"]) == (None, None, None)
    assert page.answer == ["Not confirmed yet: only 4 of its 5 seeds have finished. Repeat the command."]
    with pytest.raises(UserError, match="fixed before it ran"):
        analyse(folder, metric="best")


def rescored(report, score):
    """The same report, had its runs scored otherwise."""
    runs = [replace(f.run, score=replace(f.run.score, value=score(f.levels, f.seed))) for f in report.counted]
    return replace(report, statuses=[replace(fate, run=run) for fate, run in zip(report.counted, runs, strict=True)])


def test_luck_is_seldom_confirmed_and_a_real_gain_mostly_is(lab):
    """Each candidate has its own luck on each seed, and on each text whatever the seed: 0.002 bits per byte of each."""
    loops, candidates, luck = 200, 50, 0.002
    rng = np.random.default_rng(0)
    tried = analyse(loop(lab, [0] * candidates), planned_only=True)
    lab.folder = lab.folder.with_name("confirmation")
    confirming = analyse(confirmation(lab, lambda *_: 2))

    def is_confirmed(gain, number):
        # How hard each seed's text is, which both arms share.
        texts = rng.normal(2, 0.1, CONFIRMING_SEEDS)
        noise = rng.normal(0, luck, (2, 2, CONFIRMING_SEEDS)).sum(0) + texts - [[0], [gain]]
        report = rescored(confirming, lambda at, seed: noise[int(at["arm"] == "best"), seed])
        question = replace(report.question, confirmation=number)
        return answer(replace(report, question=question))[0].startswith("Confirmed")

    def one_loop(gain):
        """Whether its winner is confirmed. Only v1 has the gain."""
        gains = {False: 0} | {f"v{number}": gain * (number == 1) for number in range(1, candidates + 1)}
        on_the_text = {level: rng.normal(2 - own, luck) for level, own in gains.items()}
        report = rescored(tried, lambda at, _: rng.normal(on_the_text[at["ideas.gate"]], luck))
        winner = report.finalists and report.finalists[1].levels["ideas.gate"]
        return bool(winner) and is_confirmed(gains[winner], 1)

    by_luck = sum(one_loop(0) for _ in range(loops))
    real = sum(one_loop(0.01) for _ in range(loops // 4))
    by_insisting = sum(any(is_confirmed(0, number) for number in range(1, 9)) for _ in range(loops))
    print(f"\nOf {loops} loops, luck passed {by_luck}, or {by_insisting} with 8 confirmations; {real} of 50 gains")
    assert by_luck <= 0.05 * loops
    assert by_insisting <= 0.05 * loops
    assert real >= 0.8 * loops // 4
