"""Downloads and tokens are made once, appear whole or not at all, and are made again if they are damaged."""

import hashlib
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from lm.console import warn
from lm.errors import UserError
from lm.files import atomic, read_json, user_path, write_json

TOKENS_VERSION = 3
TOKENS = f"tokens-v{TOKENS_VERSION}"
DOWNLOADS = "downloads"
RECORD = ".entry.json"
RECORD_VERSION = 1
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}|\.[0-9a-f]{32}\.partial")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def cache_root() -> Path:
    return user_path(os.environ.get("LM_CACHE") or user_cache_path("lm"))


def find_cached(section: str, key: str) -> Path | None:
    """The folder for `key`, if it is there and whole."""
    folder = cache_root() / section / key[:32]
    if not _is_whole(folder):
        return None
    with suppress(OSError):  # a shared cache may be read-only
        os.utime(_last_use_marker(folder))
    return folder


def hub_entry(name: str) -> Path:
    """The model folder that hf://OWNER/NAME was imported to. Its weights have a checksum of their own."""
    folder = cache_root() / DOWNLOADS / digest(name)[:32]
    if not folder.exists():
        raise UserError(f"{name} is not in the cache. Download it with: lm inspect train.init_from={name}")
    return folder


def cached(section: str, key: str, build: Callable[[Path], None], source: str = "") -> Path:
    """The folder for `key`. If it is missing, one process fills it with `build(folder)` while the others wait."""
    if folder := find_cached(section, key):
        return folder
    folder = cache_root() / section / key[:32]
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                if folder.exists():
                    warn(f"The cache entry {folder} is damaged, so it is made again.")
                with atomic(folder) as draft:
                    draft.mkdir()
                    build(draft)
                    write_json(draft / RECORD, {"source": source, "checksums": _checksums(draft)}, RECORD_VERSION)
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache in {cache_root()} ({error}). "
            "Make room there with `lm cache --prune`, or set LM_CACHE to another folder."
        ) from error
    return folder


class CacheEntry(NamedTuple):
    """A folder of the cache, as `lm cache` lists it."""

    folder: Path
    kind: str  # tokens or download
    source: str  # empty if it is not known
    bytes: int
    last_used: float
    state: str  # whole, damaged, unfinished, or old: in a layout that this lm cannot check

    def remove(self) -> bool:
        """Remove it, or return False if a job is making it right now."""
        key = self.folder.name.removeprefix(".").removesuffix(".partial")
        try:
            with FileLock(self.folder.with_name(f"{key}.lock"), timeout=0):
                if self.folder.exists():
                    shutil.rmtree(self.folder)
        except Timeout:
            return False
        return True


def entries() -> Iterator[CacheEntry]:
    """List only lm's own, since LM_CACHE may name a folder that holds other things too."""
    root = cache_root()
    for folder in sorted([*root.glob("tokens-v*/*"), *root.glob(f"{DOWNLOADS}/*")]):
        if not _ENTRY_NAME.fullmatch(folder.name) or not folder.is_dir() or folder.is_symlink():
            continue
        kind = "download" if folder.parent.name == DOWNLOADS else "tokens"
        source = ""
        with suppress(OSError, UserError):
            source = str(read_json(folder / RECORD, RECORD_VERSION).get("source", ""))
        if folder.suffix == ".partial":
            state = "unfinished"
        elif folder.parent.name not in (TOKENS, DOWNLOADS):
            state = "old"
        else:
            state = "whole" if _is_whole(folder) else "damaged"
        with suppress(FileNotFoundError):  # A running job has replaced it meanwhile.
            size = sum(file.stat().st_size for file in folder.iterdir())
            yield CacheEntry(folder, kind, source, size, _last_use_marker(folder).stat().st_mtime, state)


def _last_use_marker(folder: Path) -> Path:
    """Return the path whose modification time is that of the entry's last use."""
    return folder / RECORD if (folder / RECORD).exists() else folder


def _is_whole(folder: Path) -> bool:
    try:
        if folder.parent.name == DOWNLOADS and not (folder / RECORD).exists():
            # An earlier lm kept no checksums, and the URL may no longer give what a stored run needs.
            return any(file.stat().st_size for file in folder.glob("[!.]*"))
        return read_json(folder / RECORD, RECORD_VERSION).get("checksums") == _checksums(folder)
    except (OSError, UserError):
        return False


def _checksums(folder: Path) -> dict[str, list[int]]:
    """The size and CRC-32 of each file. That finds damage at a fraction of SHA-256's cost."""
    checksums = {}
    for path in sorted(folder.glob("[!.]*")):
        checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                checksum = zlib.crc32(block, checksum)
            checksums[path.name] = [file.tell(), checksum]
    return checksums
