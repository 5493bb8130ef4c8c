"""The verdicts, which are all that the check has learnt about one board, and the folder that keeps them."""

import enum
import fcntl
import hashlib
import os
import platform
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

import pydelegate
from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.program import Program

MAX_HANGS = 3  # some dozens are reported to kill a core until the power is cut
_MAX_KEPT = 2048  # programs, and plans: a host that resizes its input makes new ones for ever
_DIGEST_BYTES = 12


class BoardIdentity(Struct, frozen=True):
    """Tells boards apart. A verdict holds for as long as all of this stays the same."""

    chip: tuple[str, ...]
    kernel: str
    driver: str
    pydelegate: str


class Outcome(enum.Enum):
    WRONG = "wrong"
    HUNG = "hung"
    DEAD = "dead"  # a core does not even finish the copy of a token
    SKIPPED = "skipped"  # it matches an earlier hang, and was not submitted
    REFUSED = "refused"  # by the kernel
    OUR_FAULT = "our fault"  # the simulator refuses it, so it never reached the board


class Subject(enum.Enum):
    """What a failure is laid to, which decides its workaround."""

    CORE = "core"
    LAYER = "layer"
    WHOLE_RUN = "whole run"  # every layer passed as a job of its own, but not the program as an invoke submits it


class Failure(Struct, frozen=True):
    subject: Subject
    outcome: Outcome
    nodes: tuple[int, ...] = ()  # a layer's main one first
    strategies: tuple[str, ...] = ()  # those that made the layer
    core: int | None = None  # None where the kernel chose it
    detail: str = ""
    suspects: tuple[str, ...] = ()  # the strategies that may be to blame, the likeliest first
    capture: str = ""  # a file beside the report


class Workaround(Struct):
    """What a plan, or every plan on a board, has to do without. Each entry holds the reason."""

    strategies: dict[str, str] = {}
    nodes: dict[int, str] = {}  # these stay on the CPU
    cores: dict[int, str] = {}
    ping_pong: str = ""  # rknpu's flag that lets a core fetch the next task while one runs
    tried: dict[int, list[str]] = {}  # for each node, the strategies that were turned off for its sake
    failures: list[Failure] = []


class Hang(Struct):
    attempt: str  # the name of the job that hung
    count: int = 1  # how much of the hang budget it takes
    features: frozenset[str] = frozenset()  # those of the layer, if a layer is to blame
    suspects: frozenset[str] = frozenset()  # those features that no other layer has finished with


class Verdicts(Struct):
    machine: BoardIdentity
    hangs: list[Hang] = []
    everywhere: Workaround = msgspec.field(default_factory=Workaround)  # for every plan on this board; never nodes
    passed: list[str] = []  # programs, by digest
    workarounds: dict[str, Workaround] = {}  # by the digest of the plan as it was first compiled

    @property
    def hang_count(self) -> int:
        return sum(hang.count for hang in self.hangs)


def identity_of(device: Device) -> BoardIdentity:
    driver = f"{device.target} {device.node.version}".strip()
    return BoardIdentity(
        device.compatible, f"{platform.release()} {platform.version()}", driver, pydelegate.__version__
    )


def digest(*parts: bytes | memoryview) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part)
    return found.hexdigest()[: 2 * _DIGEST_BYTES]


def program_digest(program: Program, dispatch: Dispatch) -> str:
    tasks = [(job.core, [(task.offset, task.nodes) for task in job.tasks]) for job in program.jobs]
    outline = repr((tasks, program.inputs, program.outputs, list(program.sizes.values()), dispatch))
    return digest(outline.encode(), program.commands.data, program.constants.data)


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "pydelegate"  # noqa: PTH111


_unsaved: dict[Path, bytes] = {}  # what could not be written, so that at least this process remembers it


class VerdictStore:
    """The folder of one board. It never raises for a fault of that folder, since a model must run regardless."""

    def __init__(self, cache: Path | None, machine: BoardIdentity) -> None:
        self.machine = machine
        self.folder = (cache or default_cache()).absolute() / f"board-{digest(msgspec.json.encode(machine))}"
        self.journal = self.folder / "attempts"
        self.problem = ""  # why something could not be written
        self._file = self.folder / "verdicts.json"

    def read(self) -> Verdicts:
        """Return the verdicts, or none if the file is damaged. It needs no lock, since `write` is atomic."""
        with suppress(OSError, ValueError, RecursionError, msgspec.MsgspecError):
            verdicts = msgspec.json.decode(_unsaved.get(self._file) or self._file.read_bytes(), type=Verdicts)
            if verdicts.machine == self.machine:
                return verdicts
        return Verdicts(self.machine)

    def write(self, verdicts: Verdicts) -> None:
        del verdicts.passed[:-_MAX_KEPT]
        verdicts.workarounds = dict(list(verdicts.workarounds.items())[-_MAX_KEPT:])
        _unsaved[self._file] = text = msgspec.json.encode(verdicts)
        with self.tolerant():
            draft = self._file.with_suffix(".new")
            with draft.open("wb") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())  # a hang may take the machine down
            draft.replace(self._file)
            del _unsaved[self._file]

    def clear(self) -> None:
        self.write(Verdicts(self.machine))
        with self.tolerant():
            self.journal.unlink(missing_ok=True)
            for report in self.folder.glob("report-*"):
                shutil.rmtree(report)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Let one thread of one process check the board at a time. The others wait, and then find its verdicts."""
        with ExitStack() as held:
            with self.tolerant():
                self.folder.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.folder, os.O_RDONLY)
                held.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would keep it locked
            yield

    @contextmanager
    def tolerant(self) -> Iterator[None]:
        """Turn an OSError into `problem`."""
        try:
            yield
        except OSError as error:
            self.problem = self.problem or f"{error.filename or self.folder}: {error.strerror}"
