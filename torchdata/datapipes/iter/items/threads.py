"""Maps items on a pool of threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from functools import partial
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._base import T_co
from torchdata.datapipes._clean_up import CleanUp
from torchdata.datapipes._traits import Traits, same_count
from torchdata.datapipes.iter.items.columns import check_function, mapping, output_column
from torchdata.datapipes.utils.arguments import as_bound, at_least
from torchdata.datapipes.utils.devices import device_follower
from torchdata.datapipes.utils.lengths import SameLength


@functional_datapipe("threadpool_map")
class ThreadPoolMapper(SameLength[T_co]):
    """Like `map`, but on a pool of threads that works up to `scheduled_tasks` items ahead. Order is kept.

    >>> list(IterableWrapper([-1, -2, -3]).threadpool_map(abs, max_workers=2))
    [1, 2, 3]

    `max_workers` and other keywords go to `ThreadPoolExecutor`. An error comes after all earlier items. Leaving a
    pass cancels the calls that have not begun and waits for those that have.
    """

    input_name = "datapipe"

    def __init__(
        self,
        source_datapipe: IterDataPipe,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        **threadpool_kwargs: Any,
    ) -> None:
        check_function("ThreadPoolMapper", fn, input_col)
        self.datapipe = source_datapipe
        self.fn = fn
        self.input_col = input_col
        self.output_col = output_column("ThreadPoolMapper", input_col, output_col)
        self.scheduled_tasks = at_least(1, "ThreadPoolMapper", "scheduled_tasks", scheduled_tasks)
        self.max_workers = None if max_workers is None else as_bound("ThreadPoolMapper", "max_workers", max_workers)
        self.threadpool_kwargs = threadpool_kwargs

    def declare_traits(self) -> Traits:
        return Traits(
            count=same_count,
            drops=False,
            holds=False,
            reads_ahead=True,
            in_order=self.max_workers == 1,
            functions=(self.fn,),
        )

    def _submitted(self, pool: futures.Executor, items: Iterable[Any]) -> Iterator["futures.Future[T_co]"]:
        """A future per item. The source's own error is one too, so that it keeps its place in the order."""
        apply = mapping(self.fn, self.input_col, self.output_col)
        try:
            for item in items:
                yield pool.submit(apply, item)
        except Exception as error:
            failure: futures.Future[T_co] = futures.Future()
            failure.set_exception(error)
            yield failure

    def _pool(self) -> futures.ThreadPoolExecutor:
        """A pool whose threads start on the consumer's current device."""
        options, follow = dict(self.threadpool_kwargs), device_follower()
        initializer = options.pop("initializer", None)

        def set_up(*arguments: Any) -> None:
            follow()
            if initializer is not None:
                initializer(*arguments)

        return futures.ThreadPoolExecutor(self.max_workers, initializer=set_up, **options)

    def process_items(self, items: Iterable[Any]) -> Iterator[T_co]:
        pool = self._pool()
        pending: deque[futures.Future[T_co]] = deque()
        clean_up, shut_down = CleanUp(), partial(pool.shutdown, cancel_futures=True)
        try:
            for future in self._submitted(pool, items):
                pending.append(future)
                if len(pending) > self.scheduled_tasks:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            clean_up(shut_down)
