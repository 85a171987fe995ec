"""An event loop for one pass of a pipe. This module is imported on first use, because asyncio is slow to load."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torchdata.datapipes._clean_up import CleanUp

# Otherwise the garbage collector would finalize a dropped pass's loop before its tasks are cancelled.
_open_loops: set[asyncio.AbstractEventLoop] = set()


class PrivateLoop:
    """Runs coroutines for synchronous code, and leaves the thread's own event loop, if any, alone."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        # For `asyncio.to_thread`. Closing a loop does not wait for the threads of the executor that it makes itself.
        self._executor = ThreadPoolExecutor()
        self._loop.set_default_executor(self._executor)
        self._clean_up = CleanUp()
        _open_loops.add(self._loop)

    def map(self, fn: Callable[[Any], Awaitable[Any]], items: list[Any], concurrency: int) -> list[Any]:
        """The results of `fn` on `items`, in order, with at most `concurrency` calls under way."""
        return self._run(_map(fn, items, concurrency))

    def close(self) -> None:
        """Cancel whatever still runs, and release the loop and its threads."""
        self._clean_up(self._close)

    def _close(self) -> None:
        _open_loops.discard(self._loop)
        try:
            self._run(_wind_down())
        finally:
            self._loop.close()
            self._executor.shutdown(cancel_futures=True)

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        if not _inside_a_loop():
            return self._loop.run_until_complete(coroutine)
        # A thread runs one loop at a time, and in a notebook this one is taken.
        task = self._loop.create_task(coroutine)
        with ThreadPoolExecutor(1) as helper:
            try:
                return helper.submit(self._loop.run_until_complete, task).result()
            finally:
                # After an interrupt, the helper would otherwise be joined only when the batch is done.
                self._loop.call_soon_threadsafe(task.cancel)


def _inside_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def _map(fn: Callable[[Any], Awaitable[Any]], items: list[Any], concurrency: int) -> list[Any]:
    permits = asyncio.Semaphore(concurrency)

    async def call(item: Any) -> Any:
        async with permits:
            return await fn(item)

    return await asyncio.gather(*map(call, items))


async def _wind_down() -> None:
    others = asyncio.all_tasks() - {asyncio.current_task()}
    for task in others:
        task.cancel()
    await asyncio.gather(*others, return_exceptions=True)
    await asyncio.get_running_loop().shutdown_asyncgens()
