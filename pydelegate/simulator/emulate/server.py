"""Serves a virtual board's nodes on Unix sockets, in a folder that interposer.c lays over the system's."""

import enum
import errno
import socket
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydelegate.errors import PydelegateError
from pydelegate.npu import abi
from pydelegate.simulator.board import Board
from pydelegate.simulator.kernel.base import DrmFile, fail

_MESSAGE = struct.Struct("=3Q")
_PACKET_BYTES = 1 << 15  # well inside a socket's buffer


class _MessageKind(enum.IntEnum):
    CALL_IOCTL = 0
    CALL_MMAP = 1
    COPY_FROM_CALLER = 2
    COPY_TO_CALLER = 3
    DONE = 4
    CALL_LOCK = 5
    GIVE_DESCRIPTOR = 6


class _Channel:
    """Reaches the caller during one call. The interposer hangs up when it meets a bad pointer."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection

    def read(self, address: int, size: int) -> bytes:
        if size and not address:  # refused here, so that the call can go on if the kernel's would
            fail(errno.EFAULT)
        data = bytearray()
        while missing := min(size - len(data), _PACKET_BYTES):
            self._send(_MESSAGE.pack(_MessageKind.COPY_FROM_CALLER, (address + len(data)) % (1 << 64), missing))
            data += self._connection.recv(missing) or fail(errno.EFAULT)
        return bytes(data)

    def write(self, address: int, data: bytes) -> None:
        self._send(_MESSAGE.pack(_MessageKind.COPY_TO_CALLER, address, len(data)))
        self._send(data)

    def receive(self, descriptor: int) -> int:
        socket.send_fds(self._connection, [_MESSAGE.pack(_MessageKind.GIVE_DESCRIPTOR, 0, 0)], [descriptor])
        return int.from_bytes(self._connection.recv(4) or fail(errno.EMFILE), sys.byteorder)

    def finish(self, error: int, descriptors: list[int], inherited: bool = True) -> None:
        with suppress(OSError):
            socket.send_fds(self._connection, [_MESSAGE.pack(_MessageKind.DONE, error, inherited)], descriptors)

    def _send(self, data: bytes) -> None:
        try:
            self._connection.send(data, socket.MSG_NOSIGNAL)
        except OSError:
            fail(errno.EFAULT)


class Server:
    def __init__(self, board: Board, root: Path, trace: Callable[[str], None] | None = None) -> None:
        self.opened = False
        self._board, self._trace = board, trace
        self._lock = threading.Lock()  # for opening and closing files, which rknpu's share state over
        self._listeners: dict[socket.socket, threading.Thread] = {}
        self._connections: dict[socket.socket, threading.Thread] = {}
        (root / "dev/accel").mkdir(parents=True)  # even if it stays empty, to hide a real NPU
        for path, content in board.files.items():
            _inside(root, path).write_bytes(content)
        board.on_change = partial(_overwrite, root)
        for path in board.nodes():
            listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            listener.bind(str(_inside(root, path)))
            listener.listen()
            self._listeners[listener] = threading.Thread(target=self._accept, args=(listener, path), daemon=True)
            self._listeners[listener].start()

    def close(self) -> None:
        """Hang up on everyone, and wait until their files have been released."""
        for group in (self._listeners, self._connections):
            for connection, thread in list(group.items()):
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
                thread.join()
                connection.close()

    def _accept(self, listener: socket.socket, path: str) -> None:
        with suppress(OSError):  # the listener has been shut down
            while True:
                connection, _ = listener.accept()
                thread = threading.Thread(target=self._serve, args=(connection, path), daemon=True)
                self._connections[connection] = thread
                thread.start()

    def _serve(self, connection: socket.socket, path: str) -> None:
        try:
            with self._lock:
                file = self._board.open(path)
        except PydelegateError as error:
            self._board.environment.log(str(error))
            _Channel(connection).finish(errno.ENODEV, [])
        else:
            self.opened = True
            _Channel(connection).finish(0, [])
            self._serve_file(connection, file)
        finally:
            connection.close()
            del self._connections[connection]

    def _serve_file(self, connection: socket.socket, file: DrmFile) -> None:
        try:
            while True:
                message, descriptors, _, _ = socket.recv_fds(connection, _MESSAGE.size, 1)
                if not message:
                    return
                if descriptors:  # anything else is a stray write to the node
                    with socket.socket(fileno=descriptors[0]) as channel:
                        self._answer(file, _Channel(channel), *_MESSAGE.unpack(message))
        except ConnectionError:
            return
        finally:
            with self._lock:
                file.close()

    def _answer(self, file: DrmFile, channel: _Channel, kind: int, first: int, second: int) -> None:
        error, descriptors = 0, []
        try:
            if kind == _MessageKind.CALL_MMAP:
                descriptors.append(file.mapped_object(first, second).descriptor)
            elif kind == _MessageKind.CALL_LOCK:
                descriptors.append(file.lock_descriptor())
            else:
                _ioctl(file, channel, first, second)
        except OSError as failure:
            error = failure.errno or errno.EIO
        except PydelegateError as failure:
            self._board.environment.log(str(failure))
            error = errno.EIO
        if self._trace and kind != _MessageKind.CALL_LOCK:
            name = "mmap" if kind == _MessageKind.CALL_MMAP else file.request_name(first)
            self._trace(f"{file.name} {name}: {errno.errorcode.get(error, 'ok')}")
        channel.finish(error, descriptors, file.mappings_are_inherited)


def _ioctl(file: DrmFile, channel: _Channel, request: int, address: int) -> None:
    argument = bytearray(channel.read(address, abi.argument_size(request)))
    try:
        file.ioctl(request, argument, channel)
    finally:
        if request & abi.FROM_KERNEL and argument:  # DRM copies the results back even after an error
            channel.write(address, bytes(argument))


def _overwrite(root: Path, path: str, content: bytes) -> None:
    """Change a file in place, since a reader must never find it empty."""
    with (root / path.lstrip("/")).open("r+b") as file:
        file.write(content)


def _inside(root: Path, path: str) -> Path:
    inside = root / path.lstrip("/")
    inside.parent.mkdir(parents=True, exist_ok=True)
    return inside
