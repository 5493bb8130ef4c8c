"""Serves a PCI device with one memory window to QEMU, over the vfio-user protocol."""

import enum
import os
import socket
import struct
from typing import Protocol

WINDOW_BYTES = 16 << 20
_HEADER = struct.Struct("<HHIII")  # identifier, command, size with this header, flags, error
_ACCESS = struct.Struct("<QII")  # offset, region, bytes
_IS_REPLY, _WANTS_NO_REPLY = 0x1, 0x10
_WINDOW, _CONFIGURATION = 0, 7
_REGION_BYTES = {_WINDOW: WINDOW_BYTES, _CONFIGURATION: 256}
_READ_AND_WRITE = 3
_PCI_COMMAND = 4  # the only register of the configuration space that keeps what is written


class _Command(enum.IntEnum):
    VERSION = 1
    DMA_UNMAP = 3
    DEVICE_INFO = 4
    REGION_INFO = 5
    INTERRUPT_INFO = 7
    READ = 9
    WRITE = 10


class Registers(Protocol):
    def read(self, offset: int) -> int: ...

    def write(self, offset: int, value: int) -> None: ...


class VfioDevice:
    def __init__(self, registers: Registers) -> None:
        self._registers = registers
        self._configuration = bytearray(_REGION_BYTES[_CONFIGURATION])
        struct.pack_into("<HH7xB", self._configuration, 0, 0x1234, 0x3588, 0xFF)  # vendor, device, class

    def serve(self, connection: socket.socket) -> None:
        """Answer QEMU until it hangs up."""
        while True:
            header, descriptors, _, _ = socket.recv_fds(connection, _HEADER.size, 8, socket.MSG_WAITALL)
            for descriptor in descriptors:  # the guest's memory, which the NPU has mapped already
                os.close(descriptor)
            if not header:
                return
            identifier, command, size, flags, _ = _HEADER.unpack(header)
            body = connection.recv(size - _HEADER.size, socket.MSG_WAITALL) if size > _HEADER.size else b""
            reply = self._answer(command, body)
            if not flags & _WANTS_NO_REPLY:
                connection.sendall(_HEADER.pack(identifier, command, _HEADER.size + len(reply), _IS_REPLY, 0) + reply)

    def _answer(self, command: int, body: bytes) -> bytes:
        match command:
            case _Command.READ:
                return body[: _ACCESS.size] + self._read(*_ACCESS.unpack_from(body))
            case _Command.WRITE:
                self._write(*_ACCESS.unpack_from(body)[:2], body[_ACCESS.size :])
                return body[: _ACCESS.size]
            case _Command.VERSION:
                return body[:4] + b'{"capabilities":{"max_msg_fds":8}}\0'
            case _Command.DMA_UNMAP:
                return body
            case _Command.DEVICE_INFO:
                return struct.pack("<4I", 16, 3, 9, 5)  # size, flags, regions, kinds of interrupt
            case _Command.REGION_INFO:
                (index,) = struct.unpack_from("<8xI", body)
                size = _REGION_BYTES.get(index, 0)
                return struct.pack("<4I2Q", 32, _READ_AND_WRITE if size else 0, index, 0, size, 0)
            case _Command.INTERRUPT_INFO:
                return struct.pack("<4I", 16, 0, *struct.unpack_from("<8xI", body), 0)
        return b""

    def _read(self, offset: int, region: int, size: int) -> bytes:
        if region == _WINDOW:
            return self._registers.read(offset).to_bytes(size, "little")
        return bytes(self._configuration[offset : offset + size])

    def _write(self, offset: int, region: int, data: bytes) -> None:
        if region == _WINDOW:
            self._registers.write(offset, int.from_bytes(data, "little"))
        elif offset == _PCI_COMMAND:
            self._configuration[offset : offset + len(data)] = data
