"""The hang budget: every job of the check passes through it, so that a board hangs at most MAX_HANGS times.

It skips a layer that matches an earlier hang. A layer's *features* are its strategies and register settings, and a
hang's *suspects* are the features of the hung layer that no other layer has finished with.
"""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from pydelegate.driver.base import UnfinishedJobError, UnservedJobError
from pydelegate.errors import DeviceError
from pydelegate.verify.layers import LayerJob, without_sizes
from pydelegate.verify.verdicts import MAX_HANGS, Hang, Verdicts, VerdictStore

SPENT = f"this board has used up its {MAX_HANGS} hangs"
# One mode sets a handful of fields. More suspects than this include what nearly every layer has.
_FEW_SUSPECTS = 16
_BEGUN, _ENDED = "begun", "ended"

Guard = Callable[[], AbstractContextManager[None]]  # postpones Ctrl-C, and the like, to the end of a block


class HangError(DeviceError):
    """A job hung just now."""


class SkippedJobError(DeviceError):
    """A job was not submitted, since it matches an earlier hang."""


class OutOfHangsError(DeviceError):
    """The hang budget is spent, so the board gets no more jobs."""


def is_hang(error: Exception) -> bool:
    return isinstance(error, UnfinishedJobError) and not isinstance(error, UnservedJobError)


class JobJournal:
    """A file with a line before each job and one after it. It shows the next process which jobs never came back.

    A job's name starts with a word for its group, which is its program's digest if it has one.
    """

    def __init__(self, store: VerdictStore) -> None:
        self._store = store
        self.unanswered: Counter[str] = Counter()
        self._ended: set[str] = set()
        lines = []
        with suppress(OSError):
            lines = store.journal.read_text(errors="replace").splitlines()
        for line in lines:
            self._apply(*line.partition(" ")[::2])
        # Syncing each line would take longer than the check. So only a group's first is sure to outlast a crash of the
        # machine, and when that one is found, all the group's others are synced too.
        self._cut_short = {_group(attempt) for attempt in (*self.unanswered, *self._ended)}
        self._synced: set[str] = set()

    def begin(self, attempt: str) -> None:
        if attempt not in self._ended:  # a process that dies in a job which has finished before was just killed
            self._append(_BEGUN, attempt)

    def end(self, attempt: str) -> None:
        if attempt not in self._ended:
            self._append(_ENDED, attempt)

    def tidy(self) -> None:
        """Forget the jobs that came back. Call it once every program that was begun has its verdict."""
        with self._store.tolerant():
            self._store.journal.write_text("".join(f"{_BEGUN} {attempt}\n" for attempt in self.unanswered.elements()))

    def _apply(self, event: str, attempt: str) -> None:
        if event == _BEGUN:
            self.unanswered[attempt] += 1
        elif event == _ENDED:
            self.unanswered.pop(attempt, None)
            self._ended.add(attempt)

    def _append(self, event: str, attempt: str) -> None:
        self._apply(event, attempt)
        with self._store.tolerant(), self._store.journal.open("a") as file:
            print(f"\n{event} {attempt}", file=file, flush=True)  # the last line may have been cut short
            if (group := _group(attempt)) in self._cut_short or group not in self._synced:
                os.fsync(file.fileno())
                self._synced.add(group)


def _group(attempt: str) -> str:
    return attempt.partition(" ")[0]


class HangBudget:
    """Runs jobs, and records their hangs in the verdicts. The store must stay locked while it is in use."""

    def __init__(self, store: VerdictStore, verdicts: Verdicts, uninterrupted: Guard = nullcontext) -> None:
        self._uninterrupted = uninterrupted
        self._store, self.verdicts, self.journal = store, verdicts, JobJournal(store)
        self._finished: list[LayerJob] = []

    def attempt(
        self, name: str, job: Callable[[], None], layer: LayerJob | None = None, tries: int = MAX_HANGS
    ) -> None:
        """Run `job`, which submits and waits, if that is safe. Raises HangError, SkippedJobError or OutOfHangsError.

        A process that is killed meanwhile cannot say whether the job hung. After `tries` of those, it is not run again.
        """
        strikes = self.journal.unanswered[name]
        if any(hang.attempt == name for hang in self.verdicts.hangs) or (layer and self.matches_a_hang(layer)):
            raise SkippedJobError("it is not tried, since it matches a job that hung on this board")
        if strikes >= tries:
            raise OutOfHangsError(f"{strikes} processes have ended while they waited for the same job")
        if self.verdicts.hang_count and self.left <= 0:
            raise OutOfHangsError(SPENT)
        with self._uninterrupted():  # so that what became of the job is known, and on record
            self.journal.begin(name)
            try:
                job()
            except DeviceError as error:
                if is_hang(error):
                    self._record(name, strikes + 1, layer)
                    raise HangError(str(error)) from None
                self.journal.end(name)
                raise
            self.journal.end(name)
        if layer:
            self._finished.append(layer)
            for hang in self.verdicts.hangs:
                hang.suspects -= layer.features

    def matches_a_hang(self, layer: LayerJob) -> bool:
        """Whether the layer has all the suspects of some hang. When one hang is left, any suspect is enough.

        Most layers have new sizes, so a size is suspected only where no mode is.
        """
        last_chance = self.verdicts.hang_count >= MAX_HANGS - 1
        for hang in (hang for hang in self.verdicts.hangs if hang.features):
            likeliest = without_sizes(hang.suspects) or hang.suspects
            if (likeliest or hang.features) <= layer.features:
                return True
            if last_chance and len(likeliest) <= _FEW_SUSPECTS and likeliest & layer.features:
                return True
        return False

    @property
    def suspects(self) -> frozenset[str]:
        return frozenset().union(*(hang.suspects for hang in self.verdicts.hangs))

    @property
    def left(self) -> int:
        """How many more hangs the board may have, if each job that never came back was one."""
        return MAX_HANGS - self.verdicts.hang_count - self.journal.unanswered.total()

    def blame_the_core(self) -> None:
        """Clear the layer of the last hang, which turned out to be its core's fault."""
        hang = self.verdicts.hangs[-1]
        hang.features = hang.suspects = frozenset()

    def save(self) -> None:
        self._store.write(self.verdicts)

    def _record(self, name: str, count: int, layer: LayerJob | None) -> None:
        new = Hang(name, count)
        if layer:
            new.features, new.suspects = (
                layer.features,
                layer.features.difference(*(each.features for each in self._finished)),
            )
            for old in self.verdicts.hangs:
                if shared := old.suspects & new.suspects:  # one cause is likelier than two
                    old.suspects = new.suspects = shared
        self.verdicts.hangs.append(new)
        self.save()
        self.journal.end(name)
