"""The functions that the shim calls, which keeps the host's signal handlers out of them."""

import functools
import os
import traceback
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from types import TracebackType
from typing import Any

import numpy as np

from pydelegate._shim import ffi, lib
from pydelegate.delegate.context import Pointer, address, integers, new_integers
from pydelegate.delegate.devices import check_board_file, open_device
from pydelegate.delegate.kernel import Kernel
from pydelegate.delegate.signals import Interrupted, keep_for_host
from pydelegate.delegate.state import DelegateState, live_states
from pydelegate.delegate.subgraph import Subgraph
from pydelegate.errors import PydelegateError
from pydelegate.host.delegates import note_failure
from pydelegate.measure.first_start import times_of_board
from pydelegate.options import resolve_options
from pydelegate.verify.verdicts import identity_of

PLUGIN_ADDRESS = address(ffi.addressof(lib, "plugin"))
_LONGEST_MESSAGE = 500  # characters, which fit the shim's buffer whole: TFLite cannot decode half of one

_structs: dict[int, Pointer] = {}  # each TfLiteDelegate, by its address
# A kernel holds its TfLiteDelegate too: TFLite reads that for as long as the kernel lives, destroyed or not.
_kernels: dict[int, tuple[Kernel, Pointer]] = {}
_claims: dict[int, tuple[Subgraph, set[int]]] = {}  # by context: a subgraph, and its nodes that have no kernel yet

lib.watch_signals()


def _on_error(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    keep_for_host(error)
    if not isinstance(error, PydelegateError):
        frames = traceback.extract_tb(trace)
        place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        error = PydelegateError(f"{kind.__name__}: {error}{place}")
    lib.set_failure(str(error)[:_LONGEST_MESSAGE].encode(errors="replace"))
    note_failure(error)


def _callback(function: Callable[..., None]) -> Callable[..., int]:
    @functools.wraps(function)
    def call(*arguments: Any) -> int:
        with np.errstate(all="ignore"):  # the host's np.seterr is meant for its own arithmetic
            function(*arguments)
        return int(lib.DONE)

    ffi.def_extern(error=lib.FAILED, onerror=_on_error)(call)
    return call


def _option(text: Pointer) -> str:
    return os.fsdecode(ffi.string(text)) if text else ""


@_callback
def on_create(keys: Pointer, values: Pointer, count: int, result: Pointer) -> None:
    options = resolve_options({_option(keys[index]): _option(values[index]) for index in range(count)})
    device = open_device(options)  # so that a missing NPU is reported now, and not with the first model
    device.close()
    check_board_file(options, device)
    options = replace(options, chip=device.chip)
    if not options.board:
        reopen = functools.partial(open_device, replace(options, dump=None))
        options = replace(options, times=times_of_board(device, options, reopen))
    board = identity_of(device) if options.verify and not device.in_process else None
    state = DelegateState(options, device.target, device.simulated, device.in_process, board)
    result[0] = struct = ffi.new("TfLiteDelegate *", {"flags": lib.kTfLiteDelegateFlagsAllowDynamicTensors})
    _structs[address(struct)], live_states[address(struct)] = struct, state


@_callback
def on_destroy(delegate: Pointer) -> None:
    live_states.pop(address(delegate), None)
    _structs.pop(address(delegate), None)


@_callback
def on_claim(context: Pointer, delegate: Pointer, result: Pointer) -> None:
    start = perf_counter()
    state = live_states.get(address(delegate))
    if state is None:
        raise PydelegateError("the delegate has been destroyed")
    try:
        subgraph = Subgraph(state, context)
    except Interrupted:  # the host is about to get its exception, in place of an interpreter
        result[0] = new_integers([])
        return
    if claimed := subgraph.claimed:
        _claims[address(context)] = subgraph, set(claimed)
    state.compile_seconds += perf_counter() - start
    result[0] = new_integers(claimed)


@_callback
def on_init(context: Pointer, params: Pointer, key: int) -> None:
    subgraph, waiting = _claims[address(context)]
    _kernels[key] = Kernel(subgraph, subgraph.group(context, params)), _structs[address(params.delegate)]
    waiting.difference_update(integers(params.nodes_to_replace))
    if not waiting:
        del _claims[address(context)]


@_callback
def on_prepare(context: Pointer, key: int) -> None:
    _kernels[key][0].prepare(context)


@_callback
def on_invoke(context: Pointer, key: int) -> None:
    try:
        _kernels[key][0].invoke(context)
    except BaseException as error:
        if not keep_for_host(error):
            raise
        _kernels[key][0].invoke(context)  # the host gets its exception once the invoke is whole


@_callback
def on_free(key: int) -> None:
    if key in _kernels:
        _kernels.pop(key)[0].close()
