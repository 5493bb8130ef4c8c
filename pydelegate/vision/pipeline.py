"""Works on several items at once, and delivers their results in order."""

import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


class OrderedWorkers(Generic[Item, Outcome]):
    """Threads that each take an item, `work` on it, wait for their turn, and `deliver` the outcome.

    The caller's thread reads the items, so that Ctrl-C interrupts a read that blocks. Only one item waits for a worker,
    which bounds the memory. If that item `is_live`, a newer one replaces it; any other makes the reader wait. Live
    items get only `live_threads` of the workers, since each further one would only hold an older frame.
    """

    def __init__(
        self,
        work: Callable[[Item], Outcome],
        deliver: Callable[[Item, Outcome], None],
        is_live: Callable[[Item], bool],
        threads: int,
        live_threads: int,
    ) -> None:
        self._work, self._deliver, self._is_live = work, deliver, is_live
        self._threads, self._live_threads = threads, live_threads
        self._changed = threading.Condition()  # guards all that follows
        self._waiting: Item | None = None
        self._taken = self._delivered = 0
        self._has_ended = False
        self._failure: BaseException | None = None

    def run(self, items: Iterable[Item]) -> None:
        """Deliver each item's outcome. An error is raised after the outcomes of the items before it."""
        # As daemons, they let a second Ctrl-C end the process.
        workers = [threading.Thread(target=self._serve, daemon=True) for _ in range(self._threads)]
        for worker in workers:
            worker.start()
        try:
            for item in items:
                if not self._offer(item):
                    break
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()
            for worker in workers:
                worker.join()
            if self._failure:
                raise self._failure

    def _offer(self, item: Item) -> bool:
        """Put an item where a worker will take it. Returns False if the workers have failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._waiting is None or self._is_live(self._waiting))
            self._waiting = item
            self._changed.notify_all()
            return self._failure is None

    def _can_take_or_stop(self) -> bool:
        if self._waiting is None:
            return self._has_ended
        return not self._is_live(self._waiting) or self._taken - self._delivered < self._live_threads

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(self._can_take_or_stop)
                if self._waiting is None or self._failure:
                    return
                item, turn = self._waiting, self._taken
                self._waiting, self._taken = None, turn + 1
                self._changed.notify_all()
            self._finish(item, turn)

    def _finish(self, item: Item, turn: int) -> None:
        try:
            try:
                outcome = self._work(item)
            finally:
                with self._changed:
                    self._changed.wait_for(lambda: self._delivered == turn)
            if not self._failure:
                self._deliver(item, outcome)
        except BaseException as error:
            self._failure = self._failure or error
        with self._changed:
            self._delivered += 1
            self._changed.notify_all()
