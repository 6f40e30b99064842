"""Fetches a URL once, into the cache."""

import mimetypes
import re
from base64 import b64encode
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from pathlib import Path, PurePosixPath
from string import punctuation
from urllib.parse import quote, unquote, urlsplit
from urllib.request import Request, urlopen

from lm.console import progress
from lm.data.cache import DOWNLOADS, cached, digest, find_cached
from lm.data.formats import KNOWN_SUFFIXES, format_suffixes
from lm.errors import UserError
from lm.files import file_digest
from lm.privacy import with_credentials, without_credentials

TIMEOUT_SECONDS = 30


def download(url: str, sha256: str | None) -> Path:
    url = without_credentials(url)

    def build(folder: Path) -> None:
        request = _request(with_credentials(url))
        try:
            with urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
                path = folder / _file_name(url, reply.headers.get_content_type())
                with path.open("wb") as file:
                    file.writelines(_blocks(reply))
        except (OSError, ValueError, HTTPException) as error:
            reason = without_credentials(str(error))
            raise UserError(f"Cannot download {url}: {reason}. Check the URL, or use a local copy.") from error
        if sha256 and (found := file_digest(path)) != sha256.lower():
            raise UserError(
                f"{url} has the checksum {found}, not data.sha256={sha256}. "
                "Check the URL, or set data.sha256=null if it is meant to be another file."
            )

    return next((find_download(url, sha256) or cached(DOWNLOADS, digest(url, sha256), build, url)).glob("[!.]*"))


def find_download(url: str, sha256: str | None) -> Path | None:
    """Its folder in the cache."""
    names = [url]
    with suppress(UserError):  # lm 0.2 kept it under the whole URL, which may no longer give what a run needs
        names.append(with_credentials(url))
    return next(filter(None, (find_cached(DOWNLOADS, digest(name, sha256)) for name in names)), None)


def _request(url: str) -> Request:
    """urllib would take a login for a part of the host's name."""
    login = re.search(r"(?<=://)([^/?#]+)@", url)
    request = Request(quote(url.replace(login[0], "", 1) if login else url, safe=punctuation))
    if login:
        request.add_unredirected_header("Authorization", f"Basic {b64encode(unquote(login[1]).encode()).decode()}")
    return request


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
