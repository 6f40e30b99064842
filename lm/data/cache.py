"""Downloads and tokens are made once, and appear whole or not at all."""

import hashlib
import json
import os
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from lm.errors import UserError
from lm.files import atomic, user_path


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached(section: str, key: str, build: Callable[[Path], None]) -> Path:
    """The folder for `key`. If it is missing, one process fills it with `build(folder)` while the others wait."""
    root = user_path(os.environ.get("LM_CACHE") or user_cache_path("lm"))
    folder = root / section / key[:32]
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    with atomic(folder) as draft:
                        draft.mkdir()
                        build(draft)
        except OSError as error:
            raise UserError(
                f"Cannot write to the cache in {root} ({error}). Make room there, or set LM_CACHE to another folder."
            ) from error
    return folder
