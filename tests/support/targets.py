"""Targets with made-up limits and times."""

import math
from dataclasses import replace

from pydelegate.compiler.target import Target

# Times by which only computing and barriers cost anything.
NO_OVERHEADS = {"task_ms": 0, "further_core_ms": 0, "table_upload_ms": 0}
NO_OVERHEADS |= dict.fromkeys(("bus_bytes_per_cycle", "dram_bytes_per_ms", "shared_bytes_per_ms"), math.inf)


def changed(target, **fields):
    """Each field is one of the chip's or of the timing's."""
    limits = {name: fields.pop(name) for name in list(fields) if hasattr(target.chip, name)}
    return replace(target, chip=replace(target.chip, **limits), timing=replace(target.timing, **fields))


def retarget(monkeypatch, stock=Target.of, **fields):
    """From now on the delegate hands the compiler such a target."""
    monkeypatch.setattr(Target, "of", lambda *given, **named: changed(stock(*given, **named), **fields))
