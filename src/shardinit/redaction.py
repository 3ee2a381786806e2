"""Take the secrets out of the URLs in a text: passwords, query strings and fragments."""

import re
from urllib.parse import unquote

_SCHEME = r"[A-Za-z0-9]:/{1,2}"  # `Path` makes one slash of the two
# A colon may also start a port, or join the URLs of an fsspec chain.
_PASSWORD = re.compile(rf"({_SCHEME}[^\s/:?#]*:)(?!:|\d+[/?#])((?:(?!::\w+://)\S)+)(?=@)")
_TOKEN = re.compile(r"(https?:/{1,2})([^\s/:@?#]+)(?=@)", re.IGNORECASE)  # in place of a user
_UP_TO_PUNCTUATION = r"\S*[^\s.,:;'\")\]>]"
_QUERY = re.compile(rf"({_SCHEME}[^\s?#]*)[?#]({_UP_TO_PUNCTUATION})")
_QUERY_AFTER_SPACES = re.compile(rf"({_SCHEME}[^\n?#]*)[?#](?=[\w%.-]+=)({_UP_TO_PUNCTUATION})")
_REPLACEMENTS = {_PASSWORD: r"\1***", _TOKEN: r"\1***", _QUERY: r"\1", _QUERY_AFTER_SPACES: r"\1"}
_MIN_SECRET = 6  # characters. A shorter value, as in `v=1`, would match ordinary text.


def redacted(text: object, url: str = "") -> str:
    """Return `str(text)` without secrets. Each `shardinit.Error` passes its message through this.

    The secrets of `url` are also taken out where they stand alone, as in a file system's errors.
    """
    result = str(text)
    for pattern, replacement in _REPLACEMENTS.items():
        result = pattern.sub(replacement, result)
    for secret in sorted(_secrets_of(url), key=len, reverse=True):
        result = result.replace(secret, "***")
    return result


def _secrets_of(url: str) -> set[str]:
    found = {match[2] for pattern in _REPLACEMENTS for match in pattern.finditer(url)}
    values = {value for each in found for value in re.findall(r"=([^&#]+)", each)}
    secrets = found | {value for value in values if len(value) >= _MIN_SECRET}
    return secrets | set(map(unquote, secrets))
