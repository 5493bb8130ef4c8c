"""Run a Python program, unedited, with the delegate in every Interpreter that it builds without one."""

import argparse
import os
import signal
from typing import NoReturn

import pydelegate
from pydelegate.cli import add_command_argument, command_of
from pydelegate.errors import InputError
from pydelegate.options import parse_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--options", action="append", default=[], help='for the delegate: "key:value;key:value"')
    add_command_argument(parser)


def run(args: argparse.Namespace) -> NoReturn:
    """Become the command, so that it gets every signal itself and its exit status is ours."""
    command = command_of(args, example="pydelegate run -- python app.py")
    pydelegate.enable(**parse_options(*args.options))
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot run {command[0]!r}: {getattr(error, 'strerror', error)}") from None
