"""Gets past the page that Google Drive shows before a large file."""

import re
from collections.abc import Callable
from contextlib import closing
from email.message import Message
from email.utils import collapse_rfc2231_value
from typing import Any
from urllib.parse import parse_qsl, urlencode, urljoin, urlsplit

from torchdata.datapipes._io.http_client import HttpFile, reply_of
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes._io.remote_sources import RemoteSource

_HOSTS = frozenset({"drive.google.com", "docs.google.com", "drive.usercontent.google.com"})
_LONGEST_PAGE_BYTES = 1 << 20


def is_drive_link(url: str) -> bool:
    match = re.match(r"(?i)https?://(?:[^/]*@)?([^/:?#]*)", url)
    return match is not None and match[1].lower() in _HOSTS


def open_drive_file(file_at: Callable[[str], HttpFile], url: str) -> tuple[str, RemoteSource]:
    """The name and the body of the file behind a download link or a sharing link."""
    target = re.sub(r"/file/d/([\w-]+)[^?#]*\??", r"/uc?export=download&id=\1&", url).removesuffix("&")
    file = file_at(target)
    response = file.target.call(file.get, {})
    if _file_name(response) is None:
        file = file_at(_confirmed(target, response, _read_page(file, url, response)))
        response = file.target.call(file.get, {})
    name = _file_name(response)
    if name is None:
        _read_page(file, url, response)
        raise RuntimeError(
            f"Google drive link {shown(url)} gave a page and no file: its headers don't contain "
            "content-disposition with a file name. Check that it is a link to one file, shared with anyone who has it."
        )
    return name, RemoteSource(file, reply_of(response.raw))


def _download_form(page: str) -> tuple[str | None, dict[str, str]]:
    """The action of the page's download form, if it has one, and its hidden fields."""
    # Loaded late, because its tables would slow down importing the package.
    from html.parser import HTMLParser

    actions, fields = [], {}

    class Parser(HTMLParser):
        def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
            values = {name: value or "" for name, value in attrs}
            if tag == "form" and values.get("id") in ("download-form", "downloadForm"):
                actions.append(values.get("action", ""))
            elif tag == "input" and values.get("type") == "hidden" and "name" in values:
                fields[values["name"]] = values.get("value", "")

    Parser().feed(page)
    return actions[0] if actions else None, fields


def _read_page(file: HttpFile, url: str, response: Any) -> str:
    with closing(RemoteSource(file, reply_of(response.raw))) as body:
        text = body.pread(_LONGEST_PAGE_BYTES, 0).decode(errors="replace")
    if "Google Drive - Quota exceeded" in text:
        raise RuntimeError(
            f"Google drive link {shown(url)} is unavailable because the quota was exceeded. Try again later."
        )
    return text


def _confirmed(url: str, response: Any, page: str) -> str:
    action, fields = _download_form(page)
    if action is not None:
        action = urljoin(response.url, action)
        # The user's headers go with the request, so the page cannot send it just anywhere.
        if urlsplit(action)[:2] == urlsplit(url)[:2] or (action.startswith("https:") and is_drive_link(action)):
            return _with_query(action, fields)
    tokens = [cookie.value for cookie in response.cookies if cookie.name.startswith("download_warning")]
    return _with_query(url, {"confirm": tokens[0] if tokens else "t"})


def _with_query(url: str, fields: dict[str, str]) -> str:
    parts = urlsplit(url)
    return parts._replace(query=urlencode({**dict(parse_qsl(parts.query)), **fields})).geturl()


def _file_name(response: Any) -> str | None:
    header = response.headers.get("Content-Disposition", "")
    message = Message()
    # Headers arrive decoded as Latin-1, and Drive writes UTF-8.
    message["Content-Disposition"] = header.encode("latin-1").decode(errors="replace")
    # An encoded `filename*` sorts after the plain one, and is the more exact.
    names = [value for key, value in message.get_params([], "Content-Disposition") if key == "filename"]
    if not names:
        return None
    # The name often becomes a path, so it must not lead out of a folder.
    return re.sub(r"[/\\]", "_", collapse_rfc2231_value(names[-1]))
