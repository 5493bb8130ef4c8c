"""Makes raw ioctls, and prints each answer. It runs on the real driver and under `emulate`, both with core 2 dead.

It packs every struct by itself, so that a mistake which our driver shares with our model would show.
"""

import ctypes
import errno
import json
import mmap
import os
import struct
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

VERSION, GEM_CLOSE, GET_CAP, EXPORT = 0xC0406400, 0x40086409, 0xC010640C, 0xC00C642D
CREATE_BO, SUBMIT, PREP_BO, FINI_BO = 0xC0186440, 0x40186441, 0x40106442, 0x40086443
PAGE, SOURCE = 4096, bytes(range(1, 17))
_libc = ctypes.CDLL(None, use_errno=True)


class Buffer:
    def __init__(self, file: "File", size: int = PAGE) -> None:
        self.file, self.size = file, size
        _, self.handle, self.address, self.offset = file.call(CREATE_BO, "IIQQ", size, 0, 0, 0)

    def map(self) -> mmap.mmap:
        return mmap.mmap(self.file.descriptor, self.size, offset=self.offset)

    def prepare(self, seconds: float = 5) -> None:
        self.file.call(PREP_BO, "IIq", self.handle, 0, time.monotonic_ns() + int(seconds * 1e9))

    def exchange(self, content: bytes) -> bytes:
        """Wait for the buffer's jobs, and replace its first bytes. Returns what they were."""
        self.prepare()
        with self.map() as memory:
            before, memory[: len(content)] = memory[: len(content)], content
        self.file.call(FINI_BO, "II", self.handle, 0)
        return before

    def free(self) -> None:
        self.file.call(GEM_CLOSE, "II", self.handle, 0)


class File:
    """An open node whose first three buffers hold a copy's commands, its source and its result."""

    def __init__(self, words: Sequence[int]) -> None:
        self.descriptor, self.words = os.open("/dev/accel/accel0", os.O_RDWR), words
        self.commands, self.source, self.result = Buffer(self), Buffer(self), Buffer(self)
        self.commands.exchange(struct.pack(f"<{len(words)}Q", *words))
        self.source.exchange(SOURCE)

    def call(self, request: int, layout: str, *fields: int) -> tuple[int, ...]:
        argument = ctypes.create_string_buffer(struct.pack(f"<{layout}", *fields))
        if _libc.ioctl(self.descriptor, ctypes.c_ulong(request), argument) < 0:
            raise OSError(ctypes.get_errno(), "")
        return struct.unpack_from(f"<{layout}", argument)

    def submit(self, jobs: int = 1, job_bytes: int = 40, reserved: int = 0, **changes: Any) -> None:
        """`changes` replace the lists `tasks`, `reads` and `writes`. None is a null pointer to one entry."""
        usual = {"tasks": [0, len(self.words)], "reads": [self.source.handle], "writes": [self.result.handle]}
        lists = list((usual | changes).values())
        arrays = [(ctypes.c_uint32 * len(each or ()))(*each or ()) for each in lists]
        pointers = [0 if each is None else ctypes.addressof(array) for each, array in zip(lists, arrays, strict=True)]
        counts = (1 if lists[0] is None else len(lists[0]) // 2, 8, len(lists[1]), len(lists[2]))
        table = ctypes.create_string_buffer(struct.pack("<3Q4I", *pointers, *counts).ljust(job_bytes, b"\0") * jobs)
        self.call(SUBMIT, "QIIQ", ctypes.addressof(table), jobs, job_bytes, reserved)

    def outcome(self) -> str:
        return "copied" if self.result.exchange(bytes(16)) == SOURCE else "nothing"

    def run(self, **arguments: Any) -> str:
        self.submit(**arguments)
        time.sleep(0.2 if arguments.get("writes") == [] else 0)  # there is nothing to wait on
        return self.outcome()


def probe(name: str, function: Callable[..., object], *arguments: Any, **keywords: Any) -> None:
    try:
        answer = function(*arguments, **keywords)
    except OSError as error:
        answer = errno.errorcode[error.errno or 0]
    print(f"{name}: {answer}", flush=True)


def probe_drm(file: File) -> None:
    name = ctypes.create_string_buffer(8)
    version = file.call(VERSION, "4i6Q", 9, 9, 9, 0, 4, ctypes.addressof(name), 0, 0, 0, 0)
    probe("VERSION", lambda: (version[:3], version[4], name.value))
    for capability in (0x1, 0x5, 0x6, 0x13):
        probe(f"GET_CAP {capability:#x}", file.call, GET_CAP, "QQ", capability, 0)
    probe("export", lambda: mmap.mmap(file.call(EXPORT, "IIi", file.source.handle, os.O_RDWR, 0)[2], PAGE)[:4])
    probe("export of no buffer", file.call, EXPORT, "IIi", 99, 0, 0)
    probe("an unknown request", file.call, 0xC010647F, "QQ", 0, 0)


def probe_buffers(file: File, other: File) -> None:
    probe("first buffers", lambda: [(each.handle, each.address) for each in (file.commands, file.source, file.result)])
    probe("another file's first address", lambda: other.commands.address)
    probe("CREATE_BO of 0 bytes", Buffer, file, 0)
    probe("CREATE_BO, longer", lambda: file.call(0xC0206440, "II3Q", 1, 0, 0, 0, 77)[2::2])
    probe("CREATE_BO, shorter", lambda: file.call(0xC0106440, "IIQ", 1, 0, 0)[0])
    large, _, small, _ = (Buffer(other, pages * PAGE) for pages in (3, 1, 1, 1))
    large.free()
    small.free()
    probe("the gap for one page", lambda: Buffer(other).address)
    mapped = Buffer(other, 3 * PAGE)
    with mapped.map():
        mapped.free()
        probe(
            "the address of a freed, mapped buffer is reused", lambda: Buffer(other, 3 * PAGE).address == mapped.address
        )
    probe("and once it is unmapped", lambda: Buffer(other, 3 * PAGE).address == mapped.address)
    probe("mmap through another file", mmap.mmap, other.descriptor, PAGE, offset=file.source.offset)
    probe("mmap of too much", mmap.mmap, file.descriptor, 2 * PAGE, offset=file.source.offset)
    probe("mmap of no buffer", mmap.mmap, file.descriptor, PAGE, offset=PAGE)
    probe("GEM_CLOSE of no buffer", file.call, GEM_CLOSE, "II", 99, 0)
    probe("GEM_CLOSE, other direction bits", lambda: file.call(GEM_CLOSE | 1 << 31, "II", Buffer(file).handle, 0)[1])
    for request, name, layout, rest in ((PREP_BO, "PREP_BO", "IIq", [0]), (FINI_BO, "FINI_BO", "II", [])):
        probe(f"{name} of no buffer", file.call, request, layout, 99, 0, *rest)
        probe(f"{name}, reserved", file.call, request, layout, 1, 1, *rest)


def probe_jobs(file: File) -> None:
    probe("commands at address 0", file.run)
    probe("two jobs", file.run, jobs=2)
    probe("no job", file.run, jobs=0)
    probe("a longer job", file.run, job_bytes=48)
    probe("a shorter job", file.run, job_bytes=32)
    probe("SUBMIT, reserved", file.run, reserved=1)
    probe("a null list of jobs", file.call, SUBMIT, "QIIQ", 0, 1, 40, 0)
    probe("a null list of tasks", file.run, tasks=None)
    probe("no task", file.run, tasks=[])
    probe("a task of no words", file.run, tasks=[0, 0])
    probe("an unknown handle", file.run, reads=[99])
    probe("a handle as input and output", file.run, reads=[file.result.handle])
    probe("no inputs", file.run, reads=[])
    probe("no outputs", file.run, writes=[])


def probe_cores(first: File, second: File) -> None:
    """A job that copies nothing has met core 2."""
    probe("a lone file", lambda: [first.run() for _ in range(4)])
    probe("a file beside an idle one", lambda: [second.run() for _ in range(4)])
    probe("two files in turn", lambda: [file.run() for file in (first, second) * 3])
    for seconds in (0.1, -1):
        while second.run() == "copied":
            pass
        second.run()  # it alternates between core 2 and the one that the first file is not on
        second.submit()
        probe(f"a deadline in {seconds} s, during a hang", second.result.prepare, seconds)
        probe(f"the result after the deadline in {seconds} s", second.outcome)


def main() -> None:
    words = json.loads(Path(sys.argv[1]).read_text())
    file, other = File(words), File(words)
    probe_drm(file)
    probe_buffers(file, other)
    probe_jobs(file)
    probe_cores(file, other)


if __name__ == "__main__":
    main()
