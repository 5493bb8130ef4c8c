"""Print the path of the delegate's shared library, for programs that take one."""

import argparse
import os
import sys

import pydelegate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since the command has no arguments."""


def run(args: argparse.Namespace) -> int:
    sys.stdout.buffer.write(os.fsencode(pydelegate.library_path()) + b"\n")  # for a shell, so never escaped
    return 0
