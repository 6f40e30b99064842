"""The command that confirms the best try. Its sweeps are planned and recorded, with planted scores."""

import json
import shlex
from pathlib import Path

import pytest
from reporting.conftest import planted_result

from lm.config.expand import expand
from lm.errors import UserError
from lm.launch.confirmation import plan_confirmation
from lm.launch.planning.plan import Plan
from lm.launch.sweep_folder import claim_folder
from lm.reporting import analyse
from lm.reporting.outputs.confirm import write_confirmation
from lm.reporting.pages.page import report_document
from lm.training.job import planned_corpus, record_start

IDEA = "import lm\n@lm.idea\ndef mine(model):\n    next(model.parameters()).data.add_({})\n"
CONFIRM = "experiment=runs/default/confirm.yaml"


def carry_out(words, gain):
    sweep = expand(words)
    plan = plan_confirmation(sweep, "") if sweep.question.confirms else Plan(sweep, "")
    with claim_folder(plan) as home:
        for job in (job for job in plan.jobs if not job.folder.has_result()):
            record_start(job, planned_corpus(job), 0)
            score = 2 + job.config.seed / 10 - bool(job.config.ideas) * gain * (1 + job.config.seed / 100)
            job.folder.write(planted_result(score, steps=8, val_loss=2))
        home.write_record(plan)
    report = analyse(home.folder, planned_only=True)
    write_confirmation(report, home.folder)
    return report


@pytest.fixture
def attempt(small):
    def attempt(amount, gain):
        Path("mine.py").write_text(IDEA.format(amount))
        return carry_out([*small, "tokenizer.type=char", "plugins=mine.py", "ideas.mine=false,true", "seed=0,1"], gain)

    return attempt


def texts(report):
    return {run.manifest.val_fingerprint for run in report.runs}


def test_each_confirmation_has_the_winners_code_and_text_and_seeds_of_its_own(attempt):
    attempt(0.1, gain=0.2)
    tries = attempt(0.2, gain=0.1)
    assert shlex.split(report_document(tries).fields["confirm_command"])[-1] == CONFIRM
    first = carry_out([CONFIRM], gain=0.2)
    assert report_document(first).answer == ['Confirmed: "mine_v1" helps on fresh seeds and unused text.']
    assert {run.manifest.variant.role for run in first.runs} == {"confirmation"}
    assert first.best_arm.runs[0].code == tries.versions[0].run.code != tries.versions[1].run.code
    assert carry_out([CONFIRM], gain=-1).confirmed  # a repeat finds its runs

    second = carry_out([CONFIRM, "seed=3,4,5,6,7", "run.name=again"], gain=-0.2)
    assert report_document(second).answer[0].startswith("Not confirmed")
    assert (second.folder.name, second.analyses) == ("again_2", 4)
    assert len(texts(tries) | texts(first) | texts(second)) == 1 + 5 + 5
    assert len({run.seed for report in (tries, first, second) for run in report.runs}) == 2 + 5 + 5
    assert [arm.label for arm in analyse(Path("runs")).arms.values()] == ["mine=false", "mine=v1", "mine=v2"]

    with pytest.raises(UserError, match="two arms on 5 seeds"):
        carry_out([CONFIRM, "seed=7,8"], gain=0)


def test_a_winner_whose_data_file_has_changed_is_not_confirmed_with_another(attempt):
    reading = "float(open(__file__.replace('mine.py', 'amount.json')).read())"
    for amount, gain in (0.1, 0.2), (0.2, 0.1):
        Path("amount.json").write_text(json.dumps(amount))
        report = attempt(reading, gain)
    page = report_document(report)
    assert page.paragraphs["versions"][1].text == "ideas.mine=v2 (the latest) differs from v1 in the file amount.json."
    assert "ideas.mine=v1 read the file amount.json, of which lm keeps no copy" in page.cautions[1]
    with pytest.raises(
        UserError, match=r"The file amount\.json, which your code reads, is not what .* was started with"
    ):
        carry_out([CONFIRM], gain=0.2)
    Path("amount.json").write_text("0.1")
    assert carry_out([CONFIRM], gain=0.2).confirmed
