"""Runs a program on each core of rocket, where no job can name its core.

The kernel gives a file's next job to the first of the least loaded cores. So when three files each submit a job before
any of them waits, the first gets core 0, the second core 1 and the third core 2. Another program that has the NPU open
shifts those numbers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from pydelegate.driver.base import Dispatch
from pydelegate.driver.device import Device
from pydelegate.driver.probe import Probe
from pydelegate.errors import DeviceError
from pydelegate.program import Program
from pydelegate.verify.hangs import HangError, is_hang
from pydelegate.verify.values import seeded_inputs

Attempt = Callable[[Callable[[], None]], None]  # passes a job through the hang budget


@contextmanager
def run_together(files: Sequence[Device], program: Program, attempt: Attempt) -> Iterator[list[Probe | str]]:
    """Run the whole program through every file at once, on the seeded inputs.

    Gives for each file a probe from which to read its results, or else the message of its hang.
    """
    results: list[Probe | str] = []

    def run() -> None:
        hang = None
        for submission in submissions:  # with nothing in between, so that each finds the earlier ones still busy
            submission.submit()
        for probe in probes:
            try:
                probe.wait(program.jobs)
                results.append(probe)
            except DeviceError as error:
                if not is_hang(error):
                    raise
                results.append(str(hang := error))
        if hang:
            raise hang

    with ExitStack() as held:
        probes = [held.enter_context(closing(Probe(file, program.in_one_file, Dispatch()))) for file in files]
        for probe in probes:
            probe.write_inputs(seeded_inputs(program))
        submissions = [held.enter_context(closing(probe.prepare(program.jobs, Dispatch()))) for probe in probes]
        with suppress(HangError):
            attempt(run)
        yield results
