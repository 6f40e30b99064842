import os
from pathlib import Path

import pytest

from lm.errors import UserError
from lm.ops.devices import INSTALL
from lm.privacy import shareable, with_credentials, without_credentials

SECRET = "s3cr3tXYZ"


@pytest.mark.parametrize(
    "given",
    [
        f"https://example.org/a.jsonl?token={SECRET}",
        f"https://example.org/a.jsonl?raw=true&X-Amz-Signature={SECRET}%3D&k={SECRET}",
        f"https://example.org/a.jsonl?{SECRET}==",
        f"https://example.org/a.jsonl#{SECRET}",
        f"https://example.org/bot123:{SECRET}/a.jsonl?raw=true",
        f"https://example.org/{SECRET}.txt",
        f"https://example.org/a.{SECRET}",
        f"data.path=https://example.org/Ann's chats/{SECRET}?key={SECRET}",
        f"Cannot download https://example.org/{SECRET}/a.txt: Not Found. See https://example.org/{SECRET}.",
        f"python -m lm.train -m data.path=https://a.org/{SECRET}/a,https://a.org/{SECRET}/b seed=1",
        f"https://me:{SECRET}@example.org/a.jsonl",
        f"python -m lm.train 'data.path=[https://a.org/a?k={SECRET},https://b.org/b?k={SECRET}]' seed=1",
        f"python -m lm.train loggers.comet.api_key={SECRET} seed=1",
        {"loggers": {"comet": {"api_key": SECRET, "servers": [f"postgresql://me:{SECRET}@host/db"]}}},
    ],
    ids=str,
)
def test_a_credential_is_hidden_once_and_comes_back(given):
    hidden = without_credentials(given)
    assert SECRET not in repr(hidden) + repr(shareable(given))
    assert without_credentials(hidden) == hidden
    assert with_credentials(hidden) == given


def test_what_is_no_credential_stays():
    plain = {"path": "https://example.org:80/?format=csv&raw=true", "token": "<url>", "tokens": 5}
    assert without_credentials([plain, INSTALL + "cu126"]) == [plain, INSTALL + "cu126"]


def test_a_message_keeps_the_tag_that_the_config_has():
    url = without_credentials(f"https://example.org/{SECRET}")
    for message in f"Cannot download {url}: Not Found.", f"{url} has another checksum", f"path={url} seed=1":
        assert without_credentials(message) == message


def test_two_files_behind_one_address_stay_two():
    assert without_credentials("https://example.org/get?id=1") != without_credentials("https://example.org/get?id=2")
    assert without_credentials("https://example.org/1/a.txt") != without_credentials("https://example.org/2/a.txt")


def test_a_forgotten_credential_is_asked_for(monkeypatch):
    hidden = without_credentials(f"https://example.org/a?token={SECRET}")
    for name in [name for name in os.environ if name.startswith("LM_HIDDEN_")]:
        monkeypatch.delenv(name)
    with pytest.raises(UserError, match=r"Give that setting again.*LM_HIDDEN_"):
        with_credentials(hidden)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("{here}/data/a.txt", "data/a.txt"),
        ("/home/some one/it's, private/a.txt", "…/a.txt"),
        ("lm 'data.path=/home/some one/a.txt' run.root=runs/x", "lm 'data.path=…/a.txt' run.root=runs/x"),
        ("plugins=[{here}/a.py,~/secret/b.py] model/arch=gpt2", "plugins=[a.py,…/b.py] model/arch=gpt2"),
        ("/home/me/a.py is damaged. See runs/default/log", "…/a.py is damaged. See runs/default/log"),
        ("See https://example.org/ and 3 / 4", "See https://example.org/ and 3 / 4"),
    ],
)
def test_a_shared_path_names_no_private_folder(given, shown):
    assert shareable(given.format(here=Path.cwd())) == shown
