"""Keeping credentials out of all that lm stores, and private paths out of what is made to be shared.

A credential is replaced by a tag, such as hidden-1a2b3c4d, as soon as it is read. Its value is kept only in this
process's environment, which jobs inherit, and is put back only where it is used.
"""

import functools
import hashlib
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm.errors import UserError

TAG = re.compile(r"hidden-([0-9a-f]{8})")
# Any other parameter of a URL's query may be a key that grants access.
PUBLIC_PARAMETERS = "as", "dl", "download", "format", "output", "raw", "ref", "revision"
OWN_ADVICE = "https://download.pytorch.org/whl/"  # This is the one address that lm's own messages give.
HUB = "hf://"  # This comes before the name of a model on the Hugging Face hub, which is no secret.
SECRET_NAME = r"(?:\w{0,80}(?:(?:api|access|secret)_?key|password|secret|(?:access|api|auth|hf)_?token))"

_URL = re.compile(r"""\b[a-z][a-z0-9+]{0,40}://(?:(?!,\w+://)[^\s'"])*[^\s'",\]]""", re.IGNORECASE)
# A setting that is one URL may have spaces and quotes in it.
_LONE_URL = re.compile(r"((?:[\w.+]+=)?)(\w+://(?!.*(?:://|hidden-|\. )).*)")
_PATH = re.compile(r"(^[^/]*//[^/]+/)(.+)")
_LOGIN = re.compile(r"(?<=://)[^/?#]+(?=@)")
_SECRET_SETTING = re.compile(rf"""((?<=[.{{,]) ?{SECRET_NAME}['"]?[=:] ?['"]?)([^\s'",\]}}]+)""", re.IGNORECASE)
_QUOTED = re.compile(r"""(['"]).+?\1""")
_OPAQUE = re.compile(r"""(?<=['" ])(?=[\w-]*(?:\d[A-Za-z]|[a-z][A-Z]))[\w-]{24,}(?=['"])""")
# A folder's name may have spaces, but does not run on into the next setting or sentence.
_FOLDERS = re.compile(r"""(?<![^\s=,\['"(])~?/(?:(?:(?!\.\w*\]? |: )[^/=,'"\n])*[^/=,'"\s]/)+""")


def without_credentials(value: Any) -> Any:
    """Hide a URL's login, path and query, and the values of keys such as api_key, in a text or in nested settings."""
    return _each_text(value, _hide)


def with_credentials(value: Any) -> Any:
    """Put the credentials back, for the code that needs them."""
    return _each_text(value, lambda text, _: TAG.sub(_recall, text))


def shareable(value: Any) -> Any:
    """Hide credentials and private paths. A path outside the working folder keeps only its last name."""
    return _each_text(value, lambda text, name: _without_folders(_hide(text, name)))


def code_without_secrets(line: str) -> str:
    """Make a line of the user's code safe to share. Hide any string that is named as a secret or looks like one."""
    is_named = re.search(SECRET_NAME, line, re.IGNORECASE)
    return shareable(_QUOTED.sub(r"\1…\1", line) if is_named else _OPAQUE.sub("…", line))


def _each_text(value: Any, change: Callable[[str, str], str], name: str = "") -> Any:
    if isinstance(value, dict):
        return type(value)({key: _each_text(item, change, str(key)) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(_each_text(item, change, name) for item in value)
    return change(value, name) if isinstance(value, str) else value


def _hide(text: str, name: str) -> str:
    if re.fullmatch(SECRET_NAME, name.rpartition(".")[2], re.IGNORECASE):
        return _tag(text)
    if lone := _LONE_URL.fullmatch(text):
        text = lone[1] + _public_url(lone[2])
    text = _URL.sub(lambda url: _public_url(url[0]), text)
    return _SECRET_SETTING.sub(lambda setting: setting[1] + _tag(setting[2]), text)


def _public_url(url: str) -> str:
    address, *query = re.split(r"([?#])", url, maxsplit=1)
    address = _LOGIN.sub(lambda login: _tag(login[0]), address, count=1)
    # No rule can tell a folder or a file's name from a key, so all of the path is hidden.
    if not address.startswith((OWN_ADVICE, HUB)):
        address = _PATH.sub(lambda parts: parts[1] + _tag(parts[2]), address)
    if not query:
        return address
    mark, parameters = query
    return address + mark + "&".join(map(_public_parameter, parameters.split("&")))


def _public_parameter(parameter: str) -> str:
    name, _, value = parameter.partition("=")
    if not value.strip("="):  # a bare key, perhaps with base64's padding
        return _tag(parameter)
    return parameter if name in PUBLIC_PARAMETERS else f"{name}={_tag(value)}"


def _tag(secret: str) -> str:
    if not secret or TAG.fullmatch(secret.rstrip(".:;)")):  # A message goes on after a URL.
        return secret
    os.environ[_variable(digits := _slow_digest(secret))] = secret
    return f"hidden-{digits}"


@functools.cache
def _slow_digest(secret: str) -> str:
    """The digest is slow and short, so that a tag is of little use for guessing a password."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), b"lm", 100_000, dklen=4).hex()


def _variable(digits: str) -> str:
    return f"LM_HIDDEN_{digits.upper()}"


def _recall(tag: re.Match[str]) -> str:
    variable = _variable(tag[1])
    if variable not in os.environ:
        raise UserError(
            f"lm stores no credentials, so it does not know what {tag[0]} stands for in {tag.string}. "
            f"Give that setting again in full, or put the hidden part in the variable {variable}."
        )
    return os.environ[variable]


def _without_folders(text: str) -> str:
    working_folder = str(Path.cwd())
    if text == working_folder:
        return "."
    text = re.sub(rf"(?<![\w/.]){re.escape(working_folder)}/", "", text)
    if text.startswith(("/", "~/")) and not re.search(r"[.:] ", text):  # a path alone, whatever is in its names
        return f"…/{Path(text).name}"
    return _FOLDERS.sub("…/", text)
