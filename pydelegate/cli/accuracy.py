"""Measures top-1 and top-5 over labelled photos for `classify --truth`, with the delegate and the CPU side by side."""

import argparse
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from pydelegate.cli import notice, report
from pydelegate.cli.pictures import PictureRun, find_locations
from pydelegate.errors import InputError
from pydelegate.vision.accuracy import Rankings, choose_shift, hits, possible_shifts
from pydelegate.vision.class_names import ClassNames
from pydelegate.vision.classifier import Classification, Classifier
from pydelegate.vision.photos import some_names
from pydelegate.vision.pictures import Picture
from pydelegate.vision.preprocessing import Placement
from pydelegate.vision.runners import Runner
from pydelegate.vision.sources import is_video
from pydelegate.vision.truth import Truth, read_truth, truth_from_folders

TOPS = (1, 5)


@dataclass(frozen=True)
class _Answers(Classification):
    on_cpu: Classification


class _BesideTheCpu:
    """A classifier that also runs each input on the CPU, where the run is not on the CPU already."""

    def __init__(self, classifier: Classifier, threads: int | None) -> None:
        self.model, self.labels, self._classifier, self._threads = (
            classifier.model,
            classifier.labels,
            classifier,
            threads,
        )
        self._cpu: Runner | None = None
        self._lock = threading.Lock()

    def __call__(self, runner: Runner, tensor: NDArray[Any], placement: Placement) -> _Answers:
        ours = on_cpu = self._classifier(runner, tensor, placement)
        if runner.delegate:
            with self._lock:
                self._cpu = self._cpu or Runner(self.model, None, self._threads)
                on_cpu = self._classifier(self._cpu, tensor, placement)
        return _Answers(ours.top, ours.time_ms, on_cpu)


def run(args: argparse.Namespace, classifier: Classifier) -> int:
    photos, names = _find_photos(args), ClassNames(classifier.labels, classifier.classes)
    truth = (truth_from_folders if args.truth.is_dir() else read_truth)(args.truth, photos, names)
    shifts = possible_shifts(truth, classifier.classes)
    if truth.unmatched:
        notice(f"left out, as there is no such photo: {some_names(truth.unmatched)}")
    if unlabelled := [photo for photo in photos if photo not in truth.numbers]:
        cause = "they are in no class's folder" if args.truth.is_dir() else "the truth file has no row for them"
        notice(f"left out, as {cause}: {some_names(unlabelled)}")
    ours: dict[Path, Classification] = {}
    on_cpu: dict[Path, Classification] = {}
    pictures = PictureRun(args, _BesideTheCpu(classifier, args.num_threads))
    with report.progress_bar("Classifying") as progress:

        def deliver(picture: Picture, answers: _Answers) -> None:
            ours[Path(picture.source)], on_cpu[Path(picture.source)] = answers, answers.on_cpu
            progress(len(ours), len(truth.numbers))

        pictures.run(list(truth.numbers), deliver)
    if ours:
        shift, reason = choose_shift(shifts, _rankings(on_cpu), truth, classifier.classes)
        notice(truth.origin or reason)
        if args.json:
            _print_json(args, pictures.where, truth, shift, ours, on_cpu)
        else:
            _show({"CPU": on_cpu} if args.delegate == "cpu" else {"Delegate": ours, "CPU": on_cpu}, truth, shift)
    return pictures.status


def _find_photos(args: argparse.Namespace) -> list[Path]:
    if args.json_lines:
        raise InputError("--truth gives one report at the end, so use --json and not --json-lines")
    # Labelled sets often have a subfolder for each class.
    locations = list(dict.fromkeys(find_locations(args, deep=True)))
    if args.frames is not None or any(map(is_video, locations)):
        raise InputError("--truth names photos, so it cannot go with --frames, a video, or a file that is no photo")
    photos = list(map(Path, locations))
    for path in photos:
        path.stat()  # a mistyped path is the cause to name, not the rows that then have no photo
    return photos


def _rankings(results: dict[Path, Classification]) -> Rankings:
    return {photo: [guess.index for guess in result.top] for photo, result in results.items()}


def _same_first(ours: dict[Path, Classification], on_cpu: dict[Path, Classification]) -> int:
    return sum(result.top[0].index == on_cpu[photo].top[0].index for photo, result in ours.items())


def _show(columns: dict[str, dict[Path, Classification]], truth: Truth, shift: int) -> None:
    total = len(columns["CPU"])

    def share(results: dict[Path, Classification], top: int) -> str:
        right = hits(_rankings(results), truth, shift, top)
        return f"{right} of {total} ({right / total:.1%})"

    rows = [[f"Top-{top}", *(share(results, top) for results in columns.values())] for top in TOPS]
    report.show(report.table(["", *columns], rows, numbers=(1, 2)))
    if len(columns) > 1:
        report.show(f"Both give the same first answer for {_same_first(*columns.values())} of {total}.")


def _print_json(
    args: argparse.Namespace,
    where: str,
    truth: Truth,
    shift: int,
    ours: dict[Path, Classification],
    on_cpu: dict[Path, Classification],
) -> None:
    scores = {
        name: {f"top{top}": hits(_rankings(results), truth, shift, top) for top in TOPS}
        for name, results in (("delegate", ours), ("cpu", on_cpu))
    }
    images = [
        {
            "image": str(photo),
            "top": result.top[: args.top],
            "time_ms": result.time_ms,
            "truth": truth.numbers[photo] + shift,
            "cpu_top": on_cpu[photo].top[: args.top],
        }
        for photo, result in ours.items()
    ]
    accuracy = {"photos": len(ours), **scores, "top1_agreed": _same_first(ours, on_cpu), "shift": shift}
    report.print_json({"model": str(args.model_file), "ran_on": where, "accuracy": accuracy, "images": images})
