"""Pipes that cut a pass short or declare its length."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from numbers import Real

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import Stage, T_co
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.utils.arguments import as_integer, at_least


@functional_datapipe("header")
class Header(Stage[T_co]):
    """Yield the first `limit` items, or all if it is None. No item past the limit is read.

    >>> list(IterableWrapper(range(100)).header(3))
    [0, 1, 2]

    A negative limit gives nothing. It has a length only if its source has one.
    """

    def __init__(self, source_datapipe: IterDataPipe[T_co], limit: int | None = 10) -> None:
        self.source_datapipe = source_datapipe
        if isinstance(limit, Real):
            # Limits are often computed, as in `len(pipe) / 10` or `budget - used`, or infinite.
            limit = None if limit >= sys.maxsize else int(max(limit, 0))
        self.limit = None if limit is None else max(as_integer("Header", "limit", limit), 0)

    def declare_traits(self) -> Traits:
        return Traits(
            looks=False, changes=False, drops=False, holds=False, numbers=True, settings={"limit": self.limit}
        )

    def process_items(self, items: Iterable[T_co]) -> Iterator[T_co]:
        yield from itertools.islice(items, self.limit)

    def __len__(self) -> int:
        try:
            available = len(self.source_datapipe)
        except TypeError as error:
            raise TypeError(
                "The length of this HeaderIterDataPipe cannot be determined. Its source has no length, and may end "
                f"before header({self.limit}) does. Declare one with `set_length`."
            ) from error
        return available if self.limit is None else min(available, self.limit)


@functional_datapipe("set_length")
class LengthSetter(Stage[T_co]):
    """Declare the length of a pipe that cannot know it. The items pass unchanged, however many they are.

    >>> len(IterableWrapper(["ab", "cd"]).flatmap().set_length(4))
    4
    """

    def __init__(self, source_datapipe: IterDataPipe[T_co], length: int) -> None:
        self.source_datapipe = source_datapipe
        self.length = at_least(0, "LengthSetter", "length", length, AssertionError)

    def declare_traits(self) -> Traits:
        return Traits(count=same_count, drops=False, holds=False, looks=False, changes=False, total=self.length)

    def process_items(self, items: Iterable[T_co]) -> Iterator[T_co]:
        yield from items

    def __len__(self) -> int:
        return self.length
