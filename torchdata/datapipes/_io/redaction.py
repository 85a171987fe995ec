"""Keeps credentials out of errors and warnings."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ContextDecorator, suppress
from types import TracebackType
from typing import Any
from urllib.parse import quote, quote_plus, unquote

# Up to the last "@" of the authority. The second form covers a password with a bare "/", "?" or "#" in it.
_USERINFO = re.compile(r"(?<=://)(?:[^/?#]*@|[^/?#:@\[]*:(?!\d+\b|:\w+://)[^@]*@(?:[^/?#]*@)?)")
# Libraries also quote bare paths, and URLs that a server redirected to.
_QUERY = re.compile(r"\?[^\s'\"=]*=[^\s'\"]*")
_SECRET_OPTION = re.compile(r"(?i)auth|cookie|cred|header|key|param|pass|prox|secret|sig|token|connection_string")
# Shorter values would match ordinary words.
_SHORTEST_SECRET = 4


def shown(name: object) -> str:
    """`name` for a message: a URL loses its user, password, query and fragment."""
    text = _with_both_slashes(str(name))
    return re.sub(r"(?s)[?#].*", "?...", _USERINFO.sub("", text)) if "://" in text else text


def shown_key(key: Any) -> Any:
    """A sample's `__key__` or a member's path for a message: its shard's URL loses its credentials and query."""
    if not isinstance(key, str) or not re.match(r"\w[\w+.:-]+:/", key):
        return key
    if "://" in key.partition("?")[0]:
        return shown(key)
    # A query may hold slashes, so only the last part is known to come from the member's name.
    shard, _, name = key.rpartition("/")
    safe = shown(shard)
    return key if safe == _with_both_slashes(shard) else f"{safe}/{name}"


def without_key_secrets(text: str, key: Any) -> str:
    """`text`, such as the error of a user's function, without the credentials that are in a sample's `key`."""
    safe = shown_key(key)
    return text if safe is key else _QUERY.sub("?...", text.replace(key, safe))


def _with_both_slashes(path: str) -> str:
    """In a member's path, a URL's "://" has been normalized to ":/"."""
    return re.sub(r"^(\w[\w+.:-]+):/(?!/)", r"\1://", path) if ":/" in path else path


class Redaction(ContextDecorator):
    """A context whose errors lose the credentials in a URL and in a client's options.

    An error that shows none passes unchanged. Any other is replaced by one of its type with no cause and no attributes.
    """

    def __init__(self, url: object = "", *options: Mapping[str, Any]) -> None:
        self._values = str(url), *options

    def secrets(self) -> list[str]:
        """Each spelling of each credential, longest first. Only a failure needs them, so requests do not pay."""
        spellings = {
            spelling
            for text in _secrets(self._values, secret=False)
            for spelling in (text, unquote(text), quote(text, safe=""), quote_plus(text), repr(text)[1:-1])
            if len(spelling) >= _SHORTEST_SECRET
        }
        return sorted(spellings, key=len, reverse=True)

    def scrub(self, text: str) -> str:
        text = _QUERY.sub("?...", _USERINFO.sub("", text))
        for secret in self.secrets():
            text = text.replace(secret, "...")
        return text

    def replacement(self, error: Exception) -> Exception | None:
        texts = [text for link in causes(error) for text in (str(link), repr(link))]
        if all(self.scrub(text) == text for text in texts):
            return None
        return error_like(error, self.scrub(str(error)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if not isinstance(error, Exception) or (clean := self.replacement(error)) is None:
            return
        try:
            raise clean.with_traceback(traceback) from None
        finally:
            # `from None` only hides the first error from the default traceback.
            clean.__context__ = None


class RedactedFile:
    """A library's open file, whose errors go through a `Redaction`."""

    def __init__(self, file: Any, redaction: Redaction) -> None:
        self._file = file
        self._redaction = redaction

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_file"), name)
        return self._redaction(value) if callable(value) else value

    def __iter__(self) -> "RedactedFile":
        return self

    def __next__(self) -> Any:
        with self._redaction:
            return next(self._file)


def causes(error: BaseException) -> list[BaseException]:
    """`error` and the errors behind it, outermost first."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain


def error_like(error: BaseException, message: str) -> Exception:
    """A new error that says `message`, of the nearest of `error`'s classes that can be made so."""
    for cls in type(error).__mro__:
        with suppress(Exception):
            if issubclass(cls, Exception) and message in str(made := cls(message)):
                return made
    return RuntimeError(message)


def _secrets(value: Any, *, secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets(inner, secret=secret or _SECRET_OPTION.search(str(name)) is not None)
    elif isinstance(value, (list, tuple)):
        for inner in value:
            yield from _secrets(inner, secret=secret)
    elif isinstance(value, (str, bytes)):
        text = value if isinstance(value, str) else value.decode("latin-1")
        if secret:
            # A message may quote the token of "Bearer TOKEN" alone.
            yield from (text, *text.split()[-1:])
        elif "://" in text:
            users = [userinfo[:-1] for userinfo in _USERINFO.findall(text)]
            yield from (*users, *(user.partition(":")[2] for user in users), text.partition("?")[2])
