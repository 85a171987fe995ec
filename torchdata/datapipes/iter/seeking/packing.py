"""The public forms of the stages that fill a budget of tokens. They add windows where that changes no earlier stage."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Pipe
from torchdata.datapipes._chain import Chain
from torchdata.datapipes._torch_traits import same_count
from torchdata.datapipes.iter.items.packing import Row, _LengthBatcher, _Packer
from torchdata.datapipes.iter.seeking.source import Seekable
from torchdata.datapipes.iter.seeking.windows import Windows, can_run_afresh


def _windowed(stage: Any, source_datapipe: Any) -> Any:
    source, steps = Chain.of(source_datapipe)
    seeks = isinstance(source.pipe, Seekable) and source.pipe.cursor_is_count
    is_unchanged = all(
        step.traits.is_stateless and step.traits.count in (None, same_count) and can_run_afresh(step) for step in steps
    )
    return Windows(stage, stage.chunk) if seeks and is_unchanged else stage


@functional_datapipe("pack_sequences")
class SequencePacker(Pipe[Row]):
    """Pack documents of tokens into rows of `length`, each a dict of `input_ids`, `position_ids` and `labels`.

    >>> rows = IterableWrapper([[1, 2, 3], [4, 5, 6]]).pack_sequences(4)
    >>> [(row["input_ids"].tolist(), row["position_ids"].tolist()) for row in rows]
    [([1, 2, 3, 4], [0, 1, 2, 0]), ([5, 6, 0, 0], [0, 1, 0, 1])]

    Positions start from 0 at each document, which is how transformers' models find the borders. A document's first
    token and the padding have the label -100. The model must run with `use_cache=False` and no `attention_mask`, and
    under FlashAttention on batches of one row: otherwise transformers ignores the borders.

    Args:
        split: whether a document that does not fit goes on in the next row. If not, one that is too long is an error.
        pad_id: the token that fills up a row.
        window: how many documents are packed together. After a source that seeks, and stages that take one sample at
            a time, this is the size of its `in_windows`, so that it resumes at once. By default, 8.5 times `length`.
    """

    def __new__(  # type: ignore[misc]
        cls,
        source_datapipe: IterDataPipe,
        length: int,
        *,
        split: bool = True,
        pad_id: int = 0,
        window: int | None = None,
    ) -> Any:
        chunk = _Packer.default_window(length) if window is None else window
        return _windowed(_Packer(source_datapipe, length, split=split, pad_id=pad_id, chunk=chunk), source_datapipe)


@functional_datapipe("batch_by_length")
class LengthBatcher(Pipe[Any]):
    """Batch items of similar length, so that a batch's size times its greatest length is at most `max_tokens`.

    >>> sorted(map(sorted, IterableWrapper(["a", "bbb", "c", "ddd"]).batch_by_length(6)))
    [['a', 'c'], ['bbb', 'ddd']]

    The batches come in random order. An item that is longer than `max_tokens` is an error.

    Args:
        len_fn: gives an item's length, which need not be whole.
        window: how many items are sorted together, as for `pack_sequences`. By default, 8 times `max_tokens`, but from
            1,024 to 65,536.
    """

    def __new__(  # type: ignore[misc]
        cls,
        source_datapipe: IterDataPipe,
        max_tokens: float,
        *,
        len_fn: Callable[[Any], float] = len,
        window: int | None = None,
    ) -> Any:
        chunk = _LengthBatcher.default_window(max_tokens) if window is None else window
        return _windowed(_LengthBatcher(source_datapipe, max_tokens, len_fn=len_fn, chunk=chunk), source_datapipe)
