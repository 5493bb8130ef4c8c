"""Run captured register streams on the simulator, and check them against the outputs that they expect."""

import argparse

from rich.text import Text

from pydelegate.cli import USER_MISTAKE, notice, path_argument, report
from pydelegate.errors import InputError
from pydelegate.npu.chip import RK3588
from pydelegate.options import resolve_options
from pydelegate.tools.jobs import with_clock
from pydelegate.tools.replay import ReplayReport, replay_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("captures", nargs="+", type=path_argument, metavar="CAPTURE", help=".npz files")
    report.add_report_arguments(parser)
    report.add_clock_argument(parser)


def run(args: argparse.Namespace) -> int:
    options = report.delegate_options(args)
    if options.get("device", "").lower() == "npu":
        raise InputError("replay runs on the simulator only; `pydelegate doctor` tests an NPU")
    resolve_options(with_clock(options, args.clock))  # a bad flag is said once, not for every file
    results, mistakes = [], []
    with report.progress_bar("Replaying") as progress:
        for done, path in enumerate(args.captures):
            progress(done, len(args.captures))
            try:
                results.append(replay_file(path, options, args.clock))
            except InputError as error:  # one bad file does not cost the others' results
                mistakes.append(str(error))
    if args.json and results:
        report.print_json(results)
    elif results:
        _show(results)
    for mistake in dict.fromkeys(mistakes):
        notice(mistake)
    if mistakes:
        return USER_MISTAKE
    return 0 if all(result.passed for result in results) else report.FAILED_CHECK


def _show(results: list[ReplayReport]) -> None:
    headings = ("Result", "Capture", "Jobs", "Tasks", "Largest error", "Expected from", "Estimated NPU time")
    report.show(report.table(headings, map(_row, results), numbers=(2, 3, 4)))
    for result in results:
        causes = [result.error] if result.error else []
        causes += [
            f"output {output.name} is off by up to {output.max_error:g} (allowed {output.tolerance:g}), "
            f"and {output.mean_error:.3g} on average (allowed {output.mean_tolerance:g})"
            for output in result.outputs
            if not output.passed
        ]
        report.show(*(report.text(f"{result.capture}: {cause}", report.BAD) for cause in causes))
    passed = sum(result.passed for result in results)
    report.show(f"{passed} of {len(results)} passed on the simulator's {results[0].engine} engine.")


def _row(result: ReplayReport) -> list[str | Text]:
    if not result.passed:
        verdict = report.text("FAIL", report.BAD)
    else:
        verdict = report.text("pass", report.GOOD) if result.outputs else report.text("ran", report.WARNING)
    errors = [output.max_error for output in result.outputs]
    time = result.estimated_ms and f"{result.estimated_ms:.3f} ms on {result.target} at {result.clock_mhz:g} MHz"
    if time and result.chip != RK3588.name:
        time += f", on an {result.chip.upper()}"
    return [
        verdict,
        result.capture,
        str(result.jobs),
        str(result.tasks),
        f"{max(errors):g}" if errors else "-",
        result.expected_from if result.outputs or result.error else "nothing: it has no outputs to check",
        time or "-",
    ]
