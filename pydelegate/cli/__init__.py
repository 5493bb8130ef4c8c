"""The `pydelegate` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(args)`."""

import argparse
import importlib
import io
import os
import signal
import sys
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import pydelegate
from pydelegate.errors import DeviceRunError, InputError, PydelegateError

USER_MISTAKE = 2  # or a device that cannot be opened
DEVICE_FAILURE = 3
_DIRECTION_CONTROLS = "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"

COMMANDS = {
    "classify": "name what photos show",
    "detect": "find objects in photos",
    "run": "run a Python program with the delegate, unedited",
    "partition": "show what runs where, and why",
    "bench": "time a model, delegated against the CPU",
    "compare": "measure each layer's error against the CPU",
    "disasm": "list register streams",
    "replay": "run captured register streams and check their outputs",
    "emulate": "run any program against a virtual NPU",
    "doctor": "check this machine and its NPU",
    "path": "print the path of the delegate's library",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    """Build the parser. Only the chosen command's module is imported, so that each starts quickly."""
    parser = _Parser(prog="pydelegate", description="A TensorFlow Lite delegate for the Rockchip RK3588 NPU.")
    parser.add_argument("--version", action="version", version=f"pydelegate {pydelegate.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name == chosen:
            module = importlib.import_module(f"{__name__}.{name}")
            command.description = module.__doc__
            command.set_defaults(run=module.run)
            module.add_arguments(command)
    return parser


def path_argument(text: str) -> Path:
    """Read a path, and refuse an empty one: that is a shell variable that was not set, and not the current folder."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def add_command_argument(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def command_of(args: argparse.Namespace, example: str) -> list[str]:
    """Return the program and the arguments that follow `--`."""
    command: list[str] = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise InputError(f"give a command to run, as in: {example}")
    return command


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal or reorder its line, since names come from users' files."""

    def steers(character: str) -> bool:
        return unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp") or character in _DIRECTION_CONTROLS

    return "".join(ascii(character)[1:-1] if steers(character) else character for character in text)


def notice(message: object) -> None:
    print("pydelegate:", printable(" ".join(str(message).splitlines())), file=sys.stderr, flush=True)


def _prepare_streams() -> None:
    # A stream that was closed is None, and `print` would then put notices among the results.
    sys.stdout, sys.stderr = (stream or Path(os.devnull).open("w") for stream in (sys.stdout, sys.stderr))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name or a label may not fit the locale


def _flush_results() -> None:
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
        raise


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    _prepare_streams()
    try:
        try:
            args = _parser(arguments[0] if arguments else None).parse_args(arguments)
            status: int = args.run(args)
        finally:
            _flush_results()
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except PydelegateError as error:
        notice(error)
        return DEVICE_FAILURE if isinstance(error, DeviceRunError) else USER_MISTAKE
    except OSError as error:
        notice(f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
        return USER_MISTAKE
    except MemoryError:
        notice("out of memory")
        return USER_MISTAKE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status
