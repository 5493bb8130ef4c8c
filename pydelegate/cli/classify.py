"""Name what photos or a video's frames show. Takes the flags of TensorFlow's label_image, and prints its lines."""

import argparse

from pydelegate.cli import accuracy, path_argument, pictures, running
from pydelegate.cli.results import print_results
from pydelegate.errors import InputError
from pydelegate.vision.classifier import Classification, Classifier
from pydelegate.vision.pictures import Frame, Picture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pictures.add_arguments(parser, is_required=False)
    running.add_arguments(parser, "classifier")
    add, truth = parser.add_argument, "a table of photos and their classes, or a folder with a subfolder for each class"
    add("--top", type=running.count, default=5, metavar="N", help="classes to print for each photo (default: 5)")
    add("--truth", type=path_argument, metavar="PATH", help=f"print the accuracy against {truth}")


def run(args: argparse.Namespace) -> int:
    if not args.image:
        if not (args.truth and args.truth.is_dir()):
            raise InputError("the following arguments are required: -i/--image; see `pydelegate classify --help`")
        args.image = [args.truth]
    model = running.inspect_model(args)
    if args.truth:
        return accuracy.run(args, Classifier(model, args.label_file, max(args.top, *accuracy.TOPS)))
    classifier = Classifier(model, args.label_file, args.top)
    return print_results(args, pictures.find_locations(args), classifier, _lines)


def _lines(picture: Picture, result: Classification) -> list[str]:
    guesses = result.top[:1] if isinstance(picture, Frame) else result.top
    return [f"{guess.score:08.6f}: {guess.label}" for guess in guesses]
