"""Defines the flags that say how a photo becomes a model's input, for every command that takes photos."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from pydelegate.cli import notice
from pydelegate.tools.arrays import SUFFIXES
from pydelegate.tools.feeds import Feeds
from pydelegate.vision.photos import find_images
from pydelegate.vision.preprocessing import Preprocessing


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("[]() ").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number, or one for each channel as in A,B,C") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, "(default: the model's own, or for a float input 127.5)"
    add("--input_mean", type=_numbers, metavar="A[,B,C]", help=f"subtracted from each pixel {default}")
    add("--input_std", type=_numbers, metavar="A[,B,C]", help=f"each pixel is then divided by it {default}")
    add("--crop", type=float, metavar="FRACTION", help="use only the photo's centre, such as 0.875 of its shorter side")


def preprocessing(args: argparse.Namespace) -> Preprocessing:
    return Preprocessing(args.input_mean, args.input_std, args.crop)


def find_inputs(paths: Sequence[Path]) -> list[Path]:
    """List the photos and NumPy's files that these paths name."""
    return find_images(paths, notice, otherwise=SUFFIXES)


def say_what_was_used(model: Path, files: Sequence[Path], args: argparse.Namespace) -> None:
    """Say on stderr how the files become inputs, going by the first photo and the first array."""
    firsts = {file.suffix.lower() in SUFFIXES: file for file in reversed(files)}
    for note in Feeds(model, list(firsts.values()), asked=preprocessing(args)).notes if files else ():
        notice(note)
