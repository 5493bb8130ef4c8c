"""Measure each layer's error against TFLite's reference kernels. Exit 1 if a layer is beyond its bound,
and 2 if there is no layer to check."""

import argparse

from rich.text import Text

from pydelegate.cli import inputs, path_argument, report
from pydelegate.errors import InputError
from pydelegate.tensor_error import TensorError
from pydelegate.tools import units, wording
from pydelegate.tools.compare import DEFAULT_SAMPLES, Comparison, LayerError, compare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path_argument, metavar="MODEL", help="a .tflite file")
    parser.add_argument(
        "-i",
        "--image",
        nargs="+",
        action="extend",
        type=path_argument,
        default=[],
        help="photos, .npy or .npz files, or folders of them (default: noise)",
    )
    inputs.add_arguments(parser)
    parser.add_argument("--samples", type=int, default=DEFAULT_SAMPLES, help="inputs of noise (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="for the noise (default: %(default)s)")
    report.add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    files, options, asked = inputs.find_inputs(args.image), report.delegate_options(args), inputs.preprocessing(args)
    with report.progress_bar("Comparing") as progress:
        result = compare(
            args.model, files, options, samples=args.samples, seed=args.seed, preprocessing=asked, progress=progress
        )
    inputs.say_what_was_used(args.model, files, args)
    if args.json:
        report.print_json(result)
    elif result.checked_nodes:
        _show(result)
    if not result.checked_nodes:
        raise InputError(f"no layer to check: {result.unchecked_because}")
    return 0 if result.passed else report.FAILED_CHECK


def _show(result: Comparison) -> None:
    fed = units.counted(result.inputs, "input" if result.seed is None else "noise input")
    seed = "" if result.seed is None else f" from seed {result.seed}"
    where = "The simulator" if result.simulated else "The NPU"
    headings = ("Node", "Operation", "Where", "Bound", "Isolated", "In place", "Accumulated")
    report.show(
        report.text(result.model, report.HEADING),
        f"{where} against the {result.kernels} kernels of {result.runtime}, on {fed}{seed}.",
        "Errors are in quantisation steps: the largest, and the mean in brackets.",
        "",
        report.table(headings, map(_row, result.layers + result.inner_layers), numbers=(0, 3, 4, 5, 6)),
        "",
    )
    for note in dict.fromkeys(layer.note for layer in result.layers if layer.note):
        nodes = [layer.index for layer in result.layers if layer.note == note]
        report.show(f"{'Nodes' if len(nodes) > 1 else 'Node'} {units.ranges(nodes)}: {note}.")
    for output in result.outputs:
        top1 = "" if output.top1_agreed is None else f"; top-1 agrees on {output.top1_agreed} of {result.inputs}"
        report.show(f"Output {output.name}: error {_figures(output.error)}{top1}")
    if result.unchecked_nodes:
        report.show(f"Not compared: {units.counted(result.unchecked_nodes, 'delegated node')} that never ran.")
    report.show(_verdict(result))


def _verdict(result: Comparison) -> Text:
    for layer in result.layers + result.inner_layers:
        if layer.beyond_bound:
            error, where = (layer.isolated, "") if layer.exceeds(layer.isolated) else (layer.in_place, " in its place")
            number = wording.node_number(layer.subgraph, layer.index)
            return report.text(
                f"FAIL: node {number} ({layer.op}, {layer.tensor}) is the first beyond its bound: "
                f"{_figures(error)} steps{where}, where {layer.bound} is allowed.",
                report.BAD,
            )
    return report.text(f"Every delegated layer is within its bound ({result.checked_nodes} checked).", report.GOOD)


def _figures(error: TensorError | None) -> str:
    return "-" if error is None else f"{round(error.max, 1):g} ({error.mean:.3f})"


def _row(layer: LayerError) -> list[str | Text]:
    return [
        wording.node_number(layer.subgraph, layer.index),
        f"{layer.op} with {units.ranges(list(layer.fused_with))}" if layer.fused_with else layer.op,
        "NPU" if layer.delegated else "CPU",
        "-" if layer.bound is None else str(layer.bound),
        *(
            report.text(f"FAIL {_figures(error)}", report.BAD) if layer.exceeds(error) else _figures(error)
            for error in (layer.isolated, layer.in_place)
        ),
        _figures(layer.accumulated),
    ]
