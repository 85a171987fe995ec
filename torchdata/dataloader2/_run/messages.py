"""Adds context to an exception's message, keeping its type and attributes."""

import traceback
from collections.abc import Callable
from typing import Any

from torchdata.datapipes import _torch_traits
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._torch import describe_arguments

# Where built-in and common exceptions keep the text that `str` shows, if not in `args`.
_MESSAGE_ATTRIBUTES = ("msg", "strerror", "reason", "message")


class _Verbatim(str):
    """KeyError shows its argument's repr, which would escape the line breaks."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _shows(error: BaseException, text: str) -> bool:
    try:
        return text in str(error)
    except Exception:
        return False


def reword(error: BaseException, edit: Callable[[str], str]) -> None:
    """Replace the error's message with `edit(message)`. If it makes up its message itself, add a note."""
    for name in (*_MESSAGE_ATTRIBUTES, "args"):
        old = getattr(error, name, None)
        if name == "args":
            text = edit(str(error.args[0]) if error.args else "")
            new: Any = (_Verbatim(text), *error.args[1:])
        elif isinstance(old, str):
            new = text = edit(old)
        else:
            continue
        try:
            setattr(error, name, new)
        except AttributeError:
            continue
        if _shows(error, text):
            return
        setattr(error, name, old)
    vars(error).setdefault("__notes__", []).append(edit("").strip())


def name_stage(error: Exception, stage: Any) -> None:
    """Say which stage raised, in the words of torch's iterator hook, unless a stage before it has."""
    message, *rest = error.args or ("",)
    if isinstance(message, str) and "thrown by __iter__ of" not in message and "single iterator per" not in message:
        where = f"{type(stage).__name__}({describe_arguments(stage)})"
        error.args = (f"{message}\nThis exception is thrown by __iter__ of {where}", *rest)


def name_sample(error: Exception) -> None:
    """If a map or a filter raised on a WebDataset sample, say on which. Its key begins with its shard's path."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not frame.f_globals.get("__name__", "").startswith(("torch.utils.data.datapipes.", _torch_traits.__name__)):
            continue
        # Both torch's stages and their plain bodies call the item at hand `data`.
        item = frame.f_locals.get("data")
        samples = item if isinstance(item, list) else [item]
        keys = [shown_key(sample["__key__"]) for sample in samples if isinstance(sample, dict) and "__key__" in sample]
        if keys:
            what = f"the sample {keys[0]}" if len(keys) == 1 else f"the {len(keys)} samples from {keys[0]} on"
            if not _shows(error, what):
                reword(error, lambda message, what=what: f"{message}\nIt was raised on {what}.")  # type: ignore[misc]
            return
