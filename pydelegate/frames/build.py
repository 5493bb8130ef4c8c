"""Describes the library that converts frames to setup.py, which runs this file by its path."""

from setuptools import Extension


def extensions() -> list[Extension]:
    return [
        Extension(
            "pydelegate.frames.libframes",
            sources=["pydelegate/frames/c/convert.c"],
            depends=["pydelegate/frames/arithmetic.h"],
            extra_compile_args=["-std=gnu11", "-O3", "-Wall", "-Wextra"],
        )
    ]
