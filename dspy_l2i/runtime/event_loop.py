"""Running coroutines from any thread on one event loop."""

import asyncio
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from threading import Lock

POLL_INTERVAL_SECONDS = 0.005


class SharedEventLoop:
    """An event loop that is driven by whichever thread is waiting for a result, so it has no thread of its own.

    Semaphores, locks and HTTP clients bind to the first loop that uses them, so all coroutines must share one.
    """

    def __init__(self) -> None:
        self._driver_lock, self._creation_lock = Lock(), Lock()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()

    def run[T](self, awaitable: Awaitable[T]) -> T:
        """Return the result of `awaitable`, which runs in the caller's context."""

        async def await_result() -> T:
            return await awaitable

        with self._creation_lock:
            future = asyncio.run_coroutine_threadsafe(await_result(), self._loop)

        async def wait_until_done() -> None:
            is_done = asyncio.Event()
            future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(is_done.set))
            await is_done.wait()

        def drive_loop() -> None:
            while not future.done():
                if self._driver_lock.acquire(timeout=POLL_INTERVAL_SECONDS):
                    try:
                        self._loop.run_until_complete(wait_until_done())
                    finally:
                        self._driver_lock.release()

        try:
            if asyncio._get_running_loop() is None:
                drive_loop()
            else:  # a thread can run only one loop
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(drive_loop).result()
            return future.result()
        finally:
            future.cancel()  # has an effect only after Ctrl-C
