"""Reads a board's chip, kernel and times from the JSON that any release's `doctor` has printed."""

import json
from pathlib import Path
from typing import Any

import msgspec

from pydelegate.npu.chip import CHIPS, RK3588, chip_among
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.measurements import BoardTimes, Measurement, first_fault
from pydelegate.npu.timing import stock_timing

_VERSION = 1
_MAX_BYTES = 1 << 24  # a report has well under one megabyte
_DOCTORS_KEYS = ("measurements", "findings", "compatible")
_FOREIGN = "it is not the output of `pydelegate doctor --json`"


class _DoctorFile(msgspec.Struct):
    version: int = _VERSION
    compatible: list[str] = []
    chip: str | None = None  # the first releases knew only the RK3588
    target: KernelDriver | None = None
    simulated: bool = False
    virtual_clock: bool = False
    measurements: list[Measurement] = []


def read_board_file(path: Path) -> BoardTimes:
    """Raises ValueError, with the cause, for a file that is damaged, foreign or absurd."""
    content = _read_json(path)
    if not isinstance(content, dict) or content.keys().isdisjoint(_DOCTORS_KEYS):
        raise ValueError(_FOREIGN)
    if isinstance(version := content.get("version"), int) and version > _VERSION:
        raise ValueError(f"it has format version {version}, which needs a newer pydelegate")
    try:
        report = msgspec.convert(content, _DoctorFile)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is damaged: {error}") from None
    if report.compatible and not chip_among(report.compatible):
        raise ValueError(f"it is from a {report.compatible[-1]!r}, which is not a supported chip")
    if (chip := CHIPS.get(report.chip or RK3588.name)) is None:
        raise ValueError(f"it is from a {report.chip!r}, which is not a supported chip")
    if report.target is None:
        raise ValueError("it names no kernel driver, since doctor could not open the NPU")
    if report.simulated and not report.virtual_clock:  # release 0.1 timed the simulator itself
        return BoardTimes(report.target, chip=chip)
    if fault := first_fault(report.measurements):
        raise ValueError(fault)
    times = BoardTimes(report.target, tuple(report.measurements), chip)
    times.applied_to(stock_timing(report.target, chip), report.target)  # so that a contradiction shows now
    return times


def _read_json(path: Path) -> Any:
    try:
        size = path.stat().st_size
        if not path.is_file():  # each delegate reads it anew, so a pipe will not do
            raise ValueError("it is not a regular file")
        if size > _MAX_BYTES:
            raise ValueError(_FOREIGN)
        text = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read it: {error.strerror}") from None
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON: {error}" if size else "it is empty") from None
