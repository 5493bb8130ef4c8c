"""Time models with the delegate and on the CPU, in turns. Exit 1 if a layer fails `compare`'s check."""

import argparse
from collections.abc import Callable
from pathlib import Path

from rich.text import Text

from pydelegate.cli import inputs, path_argument, report
from pydelegate.host.model import check_model
from pydelegate.tools import units, wording
from pydelegate.tools.bench import DEFAULT_RUNS, WARMUP_RUNS, BenchColumn, Benchmark, Forecast, bench
from pydelegate.tools.layer_times import LayerTime

_ESTIMATES = {
    "npu": "NPU",
    "host": "Host",
    "cpu_nodes": "Nodes on the CPU",
    "total": "Whole inference",
    "cpu_only": "CPU alone",
}
_VERDICTS = {
    True: report.text("agree", report.GOOD),
    False: report.text("DIFFER", report.BAD),
    None: Text("not checked"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", type=path_argument, metavar="MODEL", help=".tflite files")
    parser.add_argument("--runs", type=int, default=DEFAULT_RUNS, help="timed runs of each (default: %(default)s)")
    parser.add_argument("--num_threads", type=int, default=1, metavar="N", help="TFLite's threads (default: 1)")
    parser.add_argument("--layers", action="store_true", help="also time each layer, on the NPU and on the CPU")
    parser.add_argument("--streams", type=int, metavar="N", help="also measure N interpreters running at once")
    parser.add_argument(
        "-e", "--ext_delegate", action="append", default=[], metavar="PATH", help="add another delegate as a column"
    )
    parser.add_argument("-i", "--image", type=path_argument, help="a photo, .npy or .npz file (default: noise)")
    inputs.add_arguments(parser)
    report.add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    for model in args.models:  # a mistyped name should not wait behind the other models' runs
        check_model(model)
    results: list[Benchmark] = []
    try:
        for model in args.models:
            with report.progress_bar("Timing") as progress:
                result = bench(
                    model,
                    report.delegate_options(args),
                    runs=args.runs,
                    cpu_threads=args.num_threads,
                    streams=args.streams,
                    other_delegates=args.ext_delegate,
                    image=args.image,
                    preprocessing=inputs.preprocessing(args),
                    layers=args.layers,
                    progress=progress,
                )
            inputs.say_what_was_used(model, [args.image] if args.image else [], args)
            if not args.json:
                if results:
                    report.show("")
                _show(result)
            results.append(result)
    finally:
        if args.json and results:
            report.print_json(results)
    return 0 if all(result.outputs_agree for result in results) else report.FAILED_CHECK


def _show(result: Benchmark) -> None:
    cpu = f"{'with' if result.xnnpack else 'without'} XNNPACK, {units.counted(result.cpu_threads, 'thread')}"
    device = f"{'simulated' if result.simulated else 'an'} NPU under {result.target}"
    if result.simulator_threads:
        device += f", {result.engine} engine, {units.counted(result.simulator_threads, 'thread')}"
    ours = "Simulator wall time" if result.simulated else "pydelegate"
    headings = ("ms", "CPU", ours, *(Path(column.name).name for column in result.columns[2:]), "Estimated NPU time")
    report.show(
        report.text(result.model, report.HEADING),
        f"CPU: {result.runtime} {cpu}.",
        f"pydelegate: {device}; {result.note or units.counted(result.partitions, 'partition') + '.'}",
        f"{units.counted(result.runs, 'run')} of each in turns, after {1 + WARMUP_RUNS} to warm up.",
        *(report.text(line, report.WARNING) for line in wording.turned_off(result.turned_off)),
        "",
        report.table(headings, _rows(result), numbers=range(1, len(headings))),
        "",
    )
    if not result.simulated:
        rows = map(_estimate_row, result.estimates)
        report.show(report.table(("ms", "Estimated", "Measured", "Error"), rows, numbers=(1, 2, 3)), "")
    if result.layers:
        _show_layers(result)
    if result.speedup is not None:
        report.show(f"pydelegate runs at {result.speedup:.2f} times the CPU's speed.")
    elif result.partitions:
        report.show("The simulator's time is this machine's, and says nothing of an NPU's speed.")
    if result.overflows:
        again = f"The CPU did {units.counted(result.overflows, 'run')} of a partition again, which counts as host time"
        report.show(report.text(f"{again}: half precision could not hold the values.", report.WARNING))
    if not result.outputs_agree:
        report.show(report.text("FAIL: a layer is beyond its bound; `pydelegate compare` names it.", report.BAD))
    elif not result.partitions:
        report.show(report.text("Nothing ran on the NPU: both columns time the CPU.", report.WARNING))
    elif not result.conclusive:
        report.show(report.text("Not every layer was checked; `pydelegate compare` says why.", report.WARNING))


def _rows(result: Benchmark) -> list[list[str | Text]]:
    def each(label: str, cell: Callable[[BenchColumn], str | Text]) -> list[str | Text]:
        return [label, *map(cell, result.columns), ""]

    def ours(label: str, ms: float, estimate: str = "") -> list[str | Text]:
        return [f"  {label}", "", f"{ms:.3f}", *[""] * (len(result.columns) - 2), estimate]

    parts, estimate = result.breakdown, f"{result.estimated_npu_ms:.3f}" if result.partitions else "-"
    rows = [
        each("Set-up", lambda column: f"{column.setup_ms:.3f}"),
        ours("compile", parts.compile_ms),
        each("First run", lambda column: f"{column.first_run_ms:.3f}"),
        each("Steady state, median", lambda column: f"{column.median_ms:.3f}"),
        ours("device", parts.device_ms, estimate),
        ours("host: layout and ioctls", parts.host_ms),
        ours("nodes on the CPU", parts.cpu_nodes_ms),
        each("Spread between quartiles", lambda column: f"{column.spread_ms:.3f}"),
    ]
    if result.streams:
        label = f"Inferences/s, {units.counted(result.streams, 'stream')}"
        rows.append(each(label, lambda column: f"{column.inferences_per_second:.1f}"))
    if result.partitions or len(result.columns) > 2:
        rows.append(each("Outputs' RMS error, of their deviation", lambda column: f"{column.difference:.1%}"))
        rows.append(
            each("Layers", lambda column: "" if column is result.columns[0] else _VERDICTS[column.outputs_agree])
        )
    return rows


def _show_layers(result: Benchmark) -> None:
    if not any(layer.npu_ms is not None for layer in result.layers):
        source = "No layer was timed on a board, so the NPU has only its estimate. The CPU is this machine's."
    elif result.simulated:
        source = "The NPU's times are those that this virtual board was given. The CPU is this machine's."
    else:
        source = "Each was timed alone."
    headings = ("Node", "Operation", "", "Runs on", "NPU ms", "Estimated NPU ms", "CPU ms")
    table = report.table(headings, map(_layer_row, result.layers), numbers=(0, 4, 5, 6))
    report.show(report.text("Layers, the costliest first", report.HEADING), source, "", table, "")


def _layer_row(layer: LayerTime) -> list[str]:
    number = f"{layer.subgraph}:{layer.index}" if layer.subgraph else str(layer.index)
    place, on_npu = "NPU" if layer.delegated else "CPU", [layer.npu_ms, layer.estimated_npu_ms]
    if layer.fused_into is not None:
        place, on_npu = f"NPU, in {layer.fused_into}", [None, None]
    return [
        number,
        layer.op,
        layer.detail,
        place,
        *("-" if ms is None else f"{ms:.3f}" for ms in (*on_npu, layer.cpu_ms)),
    ]


def _estimate_row(each: Forecast) -> list[str]:
    measured = "-" if each.measured_ms is None else f"{each.measured_ms:.3f}"
    error = "-" if each.error is None else f"{each.error:+.0%}"
    return [_ESTIMATES[each.name], f"{each.estimated_ms:.3f}", measured, error]
