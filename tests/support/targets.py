"""Targets with made-up limits and times."""

from dataclasses import replace

from pydelegate.compiler.target import Target


def changed(target, **fields):
    """Each field is one of the chip's or of the timing's."""
    limits = {name: fields.pop(name) for name in list(fields) if hasattr(target.chip, name)}
    return replace(target, chip=replace(target.chip, **limits), timing=replace(target.timing, **fields))


def retarget(monkeypatch, stock=Target.of, **fields):
    """From now on the delegate hands the compiler such a target."""
    monkeypatch.setattr(Target, "of", lambda *given: changed(stock(*given), **fields))
