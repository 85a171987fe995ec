"""What the pipes that hold a store's client share."""

import os
import re
from typing import Any, ClassVar

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._io.redaction import shown


class ClientStage(Stage[T_co]):
    """A stage whose client is made in the process that uses it: connections survive neither a fork nor a pickle."""

    _run_state: ClassVar[tuple[str, ...]] = ("_connected",)
    _connected: tuple[int, Any] | None = None

    def _connect(self) -> Any:
        raise NotImplementedError

    def _client(self) -> Any:
        if self._connected is None or self._connected[0] != os.getpid():
            self._connected = (os.getpid(), self._connect())
        return self._connected[1]


def split_object_url(url: Any, schemes: tuple[str, ...], stage: object, *, needs_key: bool) -> tuple[str, str, str]:
    """The scheme, bucket and key of `url`. The key is taken as it stands, "?", "#" and "%" included."""
    match = re.fullmatch(r"(?s)(\w+)://([\w.-]+)(?:/(.*))?", url) if isinstance(url, str) else None
    if match is None or match[1] not in schemes or (needs_key and not match[3]):
        form = f"{schemes[0]}://BUCKET/{'KEY' if needs_key else 'PREFIX'}"
        raise ValueError(f"{type(stage).__name__} needs URLs of the form {form}, but got {shown(url)!r}.")
    return match[1], match[2], match[3] or ""
