"""Fetches a URL once, into the cache."""

import mimetypes
from collections.abc import Iterator
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from string import punctuation
from urllib.parse import quote, unquote, urlsplit
from urllib.request import urlopen

from lm.console import progress
from lm.data.cache import DOWNLOADS, cached, digest, file_digest
from lm.data.formats import KNOWN_SUFFIXES, format_suffixes
from lm.errors import UserError

TIMEOUT_SECONDS = 30


def download(url: str, sha256: str | None) -> Path:
    def build(folder: Path) -> None:
        try:
            with urlopen(quote(url, safe=punctuation), timeout=TIMEOUT_SECONDS) as reply:
                path = folder / _file_name(url, reply.headers.get_content_type())
                with path.open("wb") as file:
                    file.writelines(_blocks(reply))
        except (OSError, ValueError, HTTPException) as error:
            raise UserError(f"Cannot download {url}: {error}. Check the URL, or use a local copy.") from error
        if sha256 and (found := file_digest(path)) != sha256.lower():
            raise UserError(
                f"{url} has the checksum {found}, not data.sha256={sha256}. "
                "Check the URL, or set data.sha256=null if it is meant to be another file."
            )

    return next(cached(DOWNLOADS, digest(url, sha256), build, url).glob("[!.]*"))


def _file_name(url: str, content_type: str) -> str:
    """The name decides the format, so a URL such as /export?as=csv takes its suffix from the server."""
    if content_type == "text/html":
        raise ValueError("it is a web page, not a data file")
    name = PurePosixPath(unquote(urlsplit(url).path)).name[-60:].lstrip(".") or "download"
    suffix, compression = format_suffixes(Path(name))
    return name if suffix in KNOWN_SUFFIXES or compression else name + (mimetypes.guess_extension(content_type) or "")


def _blocks(reply: HTTPResponse) -> Iterator[bytes]:
    size, done = reply.length or 0, 0
    with progress("Downloading", size) as update:
        while block := reply.read(1 << 18):
            yield block
            update(done := done + len(block))
    if done < size:
        raise ValueError(f"it ended after {done:,} of {size:,} bytes")
