"""Describes the extension module that packs tensors to setup.py, which runs this file by its path."""

from pathlib import Path

from cffi import FFI
from setuptools import Extension

MODULE = "pydelegate.driver.packing._packing"
ROOT = Path(__file__).resolve().parents[3]
FOLDER = Path(__file__).resolve().with_name("c")
SOURCES = sorted(FOLDER.glob("*.c"))
FLAGS = ["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fvisibility=hidden", "-ffp-contract=off", "-fno-trapping-math"]


def extensions() -> list[Extension]:
    ffi, bindings = FFI(), ROOT / "build" / "packing.c"
    ffi.cdef((FOLDER / "interface.h").read_text())
    ffi.set_source(MODULE, '#include "packing.h"', compiler_verbose=False)
    bindings.parent.mkdir(exist_ok=True)
    ffi.emit_c_code(str(bindings))
    sources, headers = (
        [str(path.relative_to(ROOT)) for path in paths] for paths in ([bindings, *SOURCES], sorted(FOLDER.glob("*.h")))
    )
    return [
        Extension(
            MODULE,
            sources,
            [str(FOLDER.relative_to(ROOT))],
            depends=headers,
            extra_compile_args=FLAGS,
            libraries=["m"],
            py_limited_api=True,
        )
    ]
