import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from lm.cli import main
from lm.data import token_streams as streams
from lm.data.cache import cached
from lm.data.config import DataConfig, TokenizerConfig
from lm.data.corpus import find_prepared, prepare
from lm.errors import UserError

SMALL = TokenizerConfig(vocab_size=300)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LM_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def data(prose, write):
    return DataConfig(path=write("a.txt", prose(99)))


def test_the_cache_follows_content(prose, write):
    first, moved = (prepare(DataConfig(path=write(name, prose(99) + "a")), SMALL) for name in ("a.txt", "b.txt"))
    edited = prepare(DataConfig(path=write("a.txt", prose(99) + "b")), SMALL)
    assert first.train.filename == moved.train.filename
    assert edited.fingerprint != first.fingerprint


def test_a_file_edited_during_preparation_is_not_cached(prose, write, monkeypatch):
    path, open_tokens = write("a.txt", prose(98)), streams.open_tokens
    monkeypatch.setattr(streams, "open_tokens", lambda *args: write("a.txt", prose(97)) and open_tokens(*args))
    with pytest.raises(UserError, match="changed while it was being read"):
        prepare(DataConfig(path=path), SMALL)


DAMAGE = {
    "emptied": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "one bit": lambda file: file.write_bytes(bytes([file.read_bytes()[0] ^ 1]) + file.read_bytes()[1:]),
    "deleted": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_made_again_with_a_warning(damage, data, capsys):
    folder = Path(prepare(data, SMALL).train.filename).parent
    whole = {file: file.read_bytes() for file in folder.iterdir()}
    for file in whole:
        DAMAGE[damage](file)
        prepare(data, SMALL)
        assert f"{folder} is damaged" in capsys.readouterr().err
        assert {file: file.read_bytes() for file in folder.iterdir()} == whole


def test_an_unwritable_cache_is_named(data, monkeypatch):
    monkeypatch.setenv("LM_CACHE", data.path)
    with pytest.raises(UserError, match="set LM_CACHE"):
        prepare(data, SMALL)


def test_prepared_tokens_are_found_after_their_file_is_edited(data, write):
    corpus = prepare(data, SMALL)
    assert corpus.edited_files() == []
    write("a.txt", "Another text.")
    assert corpus.edited_files() == [Path(data.path)]
    assert find_prepared(corpus.cache_key, []).train.tolist() == corpus.train.tolist()
    DAMAGE["zeroed"](Path(corpus.val.filename))
    assert find_prepared(corpus.cache_key, []) is None


def test_a_download_without_checksums_is_kept_and_a_damaged_one_is_fetched_again():
    def fetch(content):
        return next(cached("downloads", "a" * 32, lambda folder: (folder / "a.txt").write_text(content)).glob("a.*"))

    DAMAGE["zeroed"](fetch("first"))
    file = fetch("second")
    assert file.read_text() == "second"
    file.with_name(".entry.json").unlink()
    assert fetch("third").read_text() == "second"


def test_pruning_removes_only_lms_own_stale_entries(prose, write, tmp_path, capsys):
    def entry(seed):
        return Path(prepare(DataConfig(path=write(f"{seed}.txt", prose(50, seed))), SMALL).train.filename).parent

    fresh, unused, used_again, damaged = map(entry, range(4))
    for folder in unused, used_again:
        os.utime(folder / ".entry.json", (0, 0))
    entry(2)
    DAMAGE["zeroed"](damaged / "train.bin")
    abandoned, in_progress = (fresh.with_name(f".{digit * 32}.partial") for digit in "01")
    foreign = tmp_path / "cache/downloads/holiday photos"
    for folder in abandoned, in_progress, foreign:
        folder.mkdir(parents=True)
    folders = {fresh, unused, used_again, damaged, abandoned, in_progress, foreign}

    main(["cache"])
    listing = capsys.readouterr().out
    assert re.search(r"damaged .*3\.txt\n", listing)
    assert "6 entries" in listing
    with FileLock(fresh.with_name("1" * 32 + ".lock")):
        main(["cache", "--prune"])
    assert set(filter(Path.exists, folders)) == {fresh, used_again, in_progress, foreign}
    main(["cache", "--prune", "--days", "0"])
    assert set(filter(Path.exists, folders)) == {foreign}


@pytest.mark.integration
def test_after_a_killed_job_one_of_several_builds_the_entry_afresh():
    script = """
import os
from lm.data.cache import cached
cached("test", "key", lambda folder: ((folder / "half").touch(), os._exit(9)))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 9
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "whole").write_bytes(bytes(1_000_000))

    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: cached("test", "key", build), range(4)))
    assert len(builds) == 1
    assert [file.name for file in folder.glob("[!.]*")] == ["whole"]
