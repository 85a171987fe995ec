"""Keeps credentials out of errors and warnings."""

import re

# Up to the last "@" of the authority. A password with a bare "/" in it is covered by the second form.
_USERINFO = re.compile(r"(?<=://)(?:[^/]*@|[^/:@]*:(?!\d+/)[^@]*@)")


def public_name(name: object) -> str:
    """`name` for a message: a URL loses its user, password, query and fragment."""
    text = str(name)
    if "://" not in text:
        return text
    return re.sub(r"(?s)[?#].*", "?...", _USERINFO.sub("", text))
