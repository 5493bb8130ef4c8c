"""Scores a classifier's answers against the truth, whose numbers may count a background class or leave one out."""

from pathlib import Path

from pydelegate.errors import InputError
from pydelegate.vision.truth import Truth

Rankings = dict[Path, list[int]]  # each photo's classes, best first
_MEANINGS = {0: "are the model's own", -1: "count from 1, or from a background class", 1: "leave out the background"}


def hits(rankings: Rankings, truth: Truth, shift: int, top: int) -> int:
    return sum(truth.numbers[photo] + shift in ranking[:top] for photo, ranking in rankings.items())


def possible_shifts(truth: Truth, classes: int) -> list[int]:
    """List what may be added to the truth's numbers to give the model's. Only ImageNet is numbered in two ways."""
    shifts = [0, 1] if classes == 1001 else [0, -1]
    if truth.classes and classes - truth.classes in _MEANINGS:
        shifts = [classes - truth.classes]
    if possible := [shift for shift in shifts if all(0 <= n + shift < classes for n in truth.numbers.values())]:
        return possible if classes in (1000, 1001) else possible[:1]
    photo = next(photo for photo, number in truth.numbers.items() if not 0 <= number + shifts[0] < classes)
    known = f"the model's {classes} classes are {max(-shifts[0], 0)} to {classes - 1 - shifts[0]} there"
    raise InputError(f"the truth has class {truth.numbers[photo]} in {truth.places[photo]}, but {known}")


def choose_shift(shifts: list[int], on_cpu: Rankings, truth: Truth, classes: int) -> tuple[int, str]:
    """Return the best shift and its meaning. Only the CPU's answers count, so that it cannot flatter the delegate."""
    right = {shift: hits(on_cpu, truth, shift, 1) for shift in _MEANINGS}
    chosen, best = max(shifts, key=right.__getitem__), max(right, key=right.__getitem__)
    meaning = f"the truth's numbers {_MEANINGS[chosen]}"
    if right[best] > 2 * right[chosen]:
        meaning += f"; if they {_MEANINGS[best]}, the CPU gets {right[best]} right: head them label_{classes - best}"
    return chosen, meaning
