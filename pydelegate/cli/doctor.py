"""Say what this machine has and lacks, then check every strategy on each core of its NPU against the simulator.

The results replace the delegate's verdicts on this board, and its count of hangs. It also times the board,
and later plans go by those times.
Exits 1 if there is a problem or a wrong answer. With -o dump:DIR, each test is also saved as a capture.
"""

import argparse
from collections import Counter

from rich.text import Text

from pydelegate.cli import notice, report
from pydelegate.doctor.answers import HUNG, NOT_RUN, PASSED, REFUSED, Answer
from pydelegate.doctor.checkup import NOTE, OK, Checkup, check_machine
from pydelegate.driver.system import Linux
from pydelegate.options import resolve_options
from pydelegate.streams.capture import CaptureFolder
from pydelegate.tools import wording

_STYLES = {OK: report.GOOD, PASSED: report.GOOD, NOTE: report.WARNING}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    report.add_report_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = resolve_options(report.delegate_options(args))
    if options.dump:
        CaptureFolder(options.dump, "partition")  # a bad folder is the user's mistake, and no fault of the NPU
    checkup, folder = check_machine(options, Linux())
    if args.json:
        report.print_json(checkup)
    else:
        _show(checkup)
    if folder:
        notice(f"the report on what failed is in {folder}")
    return 0 if checkup.passed else report.FAILED_CHECK


def _status(word: str) -> Text:
    return report.text(word, _STYLES.get(word, report.BAD))


def _outcome(answer: Answer) -> str:
    if answer.differing:
        where = "" if answer.core is None else f" on core {answer.core}"
        return f"{answer.differing:.2%} of values differ{where}, by up to {answer.max_error:g} steps"
    return answer.detail


def _show(checkup: Checkup) -> None:
    rows: list[list[str | Text]] = []
    for finding in checkup.findings:
        rows.append([_status(finding.status), finding.subject, finding.found])
        if finding.advice:
            rows.append(["", "", f"-> {finding.advice}"])
    title = (
        f"pydelegate {checkup.pydelegate}, Python {checkup.python}, Linux {checkup.kernel} on {checkup.architecture}"
    )
    report.show(report.text(title, report.HEADING), report.table(["", "", ""], rows), "")
    if not checkup.answers:
        report.show("No known-answer test was run.")
        return
    where = "the simulator, which says nothing about any board" if checkup.simulated else "the NPU"
    rows = [[_status(a.result), a.name, _outcome(a)] for a in checkup.answers if a.result != NOT_RUN or a.detail]
    counts = Counter(answer.result for answer in checkup.answers)
    summary = ", ".join(f"{count} {result}" for result, count in counts.items())
    report.show(report.text(f"Known answers on {where}", report.HEADING), report.table(["", "", ""], rows), "", summary)
    if counts[HUNG] or counts[REFUSED]:
        report.show("Stopped at the first hang: repeated hangs can kill a core until the power is cut.")
    report.show(*(report.text(line, report.BAD) for line in wording.turned_off(checkup.turned_off)))
    if checkup.measurements:
        where = "a virtual board, which are those that it was given" if checkup.simulated else "this board"
        rows = [
            [each.name, f"{each.measured:.4g}", "" if each.assumed is None else f"{each.assumed:.4g}", each.unit]
            for each in checkup.measurements
        ]
        table = report.table(["", "Measured", "Assumed", ""], rows, numbers=(1, 2))
        report.show("", report.text(f"Times on {where}", report.HEADING), table, "")
    if not checkup.simulated:
        report.show("Whatever the result, the project would like the output of `pydelegate doctor --json`.")
