"""Prints what `classify` and `detect` find: as lines, as JSON lines, or as one JSON report."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydelegate.cli import notice, printable, report
from pydelegate.cli.pictures import PictureRun
from pydelegate.cli.running import PictureReader, PictureResult
from pydelegate.vision.pictures import Frame, Picture
from pydelegate.vision.video import Location


def print_results(
    args: argparse.Namespace,
    locations: Sequence[Location],
    reader: PictureReader[PictureResult],
    lines: Callable[[Picture, PictureResult], list[str]],
    keep: Callable[[Picture, PictureResult], None] | None = None,
) -> int:
    """Run the reader on every picture, and return the exit status. A frame's `lines` are joined into one."""
    has_folder = any(isinstance(each, Path) and each.is_dir() for each in args.image)
    with_names = args.frames is None and (len(locations) > 1 or has_folder)
    records: dict[str, list[dict[str, Any]]] = {}
    last_source = None

    def deliver(picture: Picture, result: PictureResult) -> None:
        nonlocal last_source
        if keep:
            keep(picture, result)
        if args.json:
            records.setdefault("frames" if isinstance(picture, Frame) else "images", []).append(
                _record(picture, result)
            )
        elif args.json_lines:
            report.print_json_line(_record(picture, result))
        else:
            if isinstance(picture, Frame):
                is_new, shown = picture.source != last_source, ["; ".join(lines(picture, result))]
            else:
                is_new, shown = True, [*lines(picture, result), f"time: {result.time_ms:.3f}ms"]
            heading = [f"{picture.source}:"] if with_names and is_new else []
            print("\n".join(map(printable, heading + shown)), flush=True)
            last_source = picture.source

    run = PictureRun(args, reader)
    try:
        run.run(locations, deliver)
    finally:  # a camera's stream ends with Ctrl-C
        rates: dict[str, Any] = {}
        if run.rates.frames:
            notice(run.rates)
            rates = {"converted_with": run.converted_with or "the CPU", **run.rates.figures()}
        if records:
            report.print_json({"model": str(reader.model.path), "ran_on": run.where, **rates, **records})
    return run.status


def _record(picture: Picture, result: object) -> dict[str, Any]:
    place = {"frame": picture.number, "time_s": picture.time_s} if isinstance(picture, Frame) else {}
    return {"image": picture.source, **place, **vars(result)}
