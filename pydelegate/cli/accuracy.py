"""`classify --truth`: top-1 and top-5 over labelled photos, for the delegate and the CPU side by side."""

import argparse
from pathlib import Path

from pydelegate.cli import USER_MISTAKE, notice, report, running
from pydelegate.errors import InputError
from pydelegate.vision.accuracy import Rankings, choose_shift, hits, possible_shifts
from pydelegate.vision.classifier import Classification, Classifier
from pydelegate.vision.model import Runner
from pydelegate.vision.photos import some_names
from pydelegate.vision.truth import Truth, read_truth

TOPS = (1, 5)


def run(args: argparse.Namespace, classifier: Classifier) -> int:
    if args.frames is not None:
        raise InputError("--truth names photos, so it cannot go with --frames")
    # Labelled sets often have a subfolder for each class.
    photos = list(dict.fromkeys(running.find_photos(args, deep=True)))
    for path in photos:
        path.stat()  # a mistyped path is the cause to name, not the rows that then have no photo
    truth = read_truth(args.truth, photos, classifier.classes)
    shifts = possible_shifts(truth, classifier.classes)
    runner, where = running.start(args, classifier)
    if truth.unmatched:
        notice(f"left out, as there is no such photo: {some_names(truth.unmatched)}")
    if unlabelled := [photo for photo in photos if photo not in truth.numbers]:
        notice(f"left out, as the truth file has no row for them: {some_names(unlabelled)}")
    cpu = runner if args.delegate == "cpu" else Runner(classifier.model, None, args.num_threads)
    ours: dict[Path, Classification] = {}
    on_cpu: dict[Path, Classification] = {}
    with report.progress_bar("Classifying") as progress:
        for path, photo in running.readable(truth.numbers):
            progress(len(ours), len(truth.numbers))
            prepared = classifier.model.input.prepare(photo)
            ours[path] = classifier(runner, *prepared)
            on_cpu[path] = ours[path] if cpu is runner else classifier(cpu, *prepared)
    if ours:
        shift, reason = choose_shift(shifts, _rankings(on_cpu), truth, classifier.classes)
        notice(reason)
        if args.json:
            _print_json(args, where, truth, shift, ours, on_cpu)
        else:
            _show({"CPU": on_cpu} if cpu is runner else {"Delegate": ours, "CPU": on_cpu}, truth, shift)
    return 0 if len(ours) == len(truth.numbers) else USER_MISTAKE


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
