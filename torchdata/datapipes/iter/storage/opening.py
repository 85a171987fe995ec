"""What the openers share."""

from collections.abc import Callable
from typing import Any

from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._io.redaction import RedactedFile, Redaction


def opened(open_file: Callable[[str], Any], mode: str, redaction: Redaction) -> StreamWrapper:
    """The stream of `open_file(mode)`, in which "b" and "t" are short for "rb" and "rt"."""
    with redaction:
        file = open_file("r" + mode if mode in ("b", "t") else mode)
    return StreamWrapper(RedactedFile(file, redaction) if redaction.secrets else file)
