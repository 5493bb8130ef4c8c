"""The shim's two binaries.

libpydelegate.so is what TFLite loads. It refers to no Python symbol, so a host without Python can open it.
pydelegate._shim is the cffi module with the callbacks, which the library imports once Python runs.
"""

from pathlib import Path

import cffi
from setuptools import Extension

FOLDER = Path("delegate_shim")
FLAGS = ["-std=gnu11", "-Wall", "-Wextra"]

DECLARATIONS = """
typedef enum { DONE, FAILED } Outcome;
extern "Python" {
    Outcome on_create(const char **keys, const char **values, int count, TfLiteDelegate **delegate);
    Outcome on_destroy(TfLiteDelegate *delegate);
    Outcome on_claim(TfLiteContext *context, TfLiteDelegate *delegate, TfLiteIntArray **nodes);
    Outcome on_init(TfLiteContext *context, TfLiteDelegateParams *params, uintptr_t kernel);
    Outcome on_prepare(TfLiteContext *context, uintptr_t kernel);
    Outcome on_invoke(TfLiteContext *context, uintptr_t kernel);
    Outcome on_free(uintptr_t kernel);
}
extern Plugin plugin;
void set_failure(const char *message);
void open_sandbox(SandboxContext *sandbox, TfLiteContext *host, TfLiteTensor *tensors, size_t capacity);
int call_guarded(int (*kernel)(TfLiteContext *, TfLiteNode *), TfLiteContext *context, TfLiteNode *node);
void watch_signals(void);
bool on_main_thread(void);
void keep_exception(void *exception);
int find_bell(void);
void set_bell(int number);
bool run_handlers(void);
void *malloc(size_t bytes);
void free(void *memory);
"""


def extensions() -> list[Extension]:
    ffi = cffi.FFI()
    ffi.cdef("".join((FOLDER / name).read_text() for name in ("tflite.h", "plugin.h", "sandbox.h")) + DECLARATIONS)
    source = "".join(f'#include "{name}"\n' for name in ("callbacks.c", "sandbox.c", "aborts.c"))
    ffi.set_source("pydelegate._shim", source, compiler_verbose=False)
    generated = Path("build", "_shim.c")
    generated.parent.mkdir(exist_ok=True)
    ffi.emit_c_code(str(generated))
    files = [str(path) for path in sorted(FOLDER.glob("*.*"))]
    return [
        Extension(
            "pydelegate._shim",
            [str(generated)],
            include_dirs=[str(FOLDER)],
            depends=files,
            extra_compile_args=[*FLAGS, "-Wno-unused-parameter", "-Wno-missing-field-initializers"],  # cffi's code
            py_limited_api=True,
        ),
        Extension(
            "pydelegate.libpydelegate",
            [str(FOLDER / "plugin.c"), str(FOLDER / "python.c")],
            include_dirs=[str(FOLDER)],
            depends=files,
            extra_compile_args=[*FLAGS, "-fvisibility=hidden"],
            libraries=["dl", "pthread"],
            extra_link_args=["-Wl,-z,nodelete"],  # Python and the fork handlers outlive a dlclose
        ),
    ]
