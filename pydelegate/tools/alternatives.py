"""Plans a model again with each choice that its owner has, and keeps the choices that make it quicker."""

import io
from collections.abc import Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from pydelegate.compiler.ops.common import FLOAT_IS_ALLOWED
from pydelegate.delegate import DelegateState, state_of
from pydelegate.errors import PydelegateError
from pydelegate.host.model import Kernels, open_model
from pydelegate.npu.abi import RKNPU_CORES
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import Options
from pydelegate.tools.jobs import DelegateOptions
from pydelegate.tools.partition import Alternative, PartitionReport, report_plans, report_state
from pydelegate.tools.session import Progress, load_quietly, planned, plans_of

LEAST_GAIN = 0.02  # of the whole time, for each choice in an alternative
_KERNELS = {KernelDriver.ROCKET: "the mainline kernel", KernelDriver.RKNPU: "Rockchip's kernel"}


class _Change(NamedTuple):
    name: str
    options: Mapping[str, str]


_HALF_PRECISION = _Change("half precision", {"fp16": "1"})
_ALL_CORES = _Change("three cores", {"cores": ",".join(map(str, range(RKNPU_CORES)))})
_DEFAULT_POLICY = _Change("the default policy", {"policy": "fast"})

_Choices = tuple[_Change, ...]


def partition_with_alternatives(model: Path, options: DelegateOptions, progress: Progress) -> PartitionReport:
    """Report on a model, and on the other plans that would be quicker.

    A board that has failed the check gets no alternatives, since only another check could tell what they would be.
    """
    state = planned(model, options)
    report = report_state(model, state)
    if state.turned_off or not report.nodes:
        return report
    candidates = list(_candidates(state))
    tried: list[tuple[_Choices, Alternative]] = []
    for done, choices in enumerate(candidates):
        progress(done, len(candidates))
        if alternative := _plan(model, options, state, choices):
            tried.append((choices, alternative))

    def helps(choices: _Choices, alternative: Alternative) -> bool:
        """Tell whether it is quicker than every plan that makes only some of its choices."""
        fewer = (other for some, other in tried if some != choices and all(choice in choices for choice in some))
        to_beat = min([report.estimated_total_ms, *(other.estimated_total_ms for other in fewer)])
        return alternative.estimated_total_ms < (1 - LEAST_GAIN) * to_beat

    helpful = [alternative for choices, alternative in tried if helps(choices, alternative)]
    return replace(report, alternatives=tuple(sorted(helpful, key=lambda each: -each.estimated_total_ms)))


def _candidates(state: DelegateState) -> Iterator[_Choices]:
    """Yield every combination of the choices that have not been made yet."""
    (other,) = set(KernelDriver) - {state.target}
    chip = state.options.chip
    board = {"device": "sim"} | ({} if chip is Options.chip else {"chip": chip.name})
    simulated = {} if state.in_process else board  # a board ignores the option target
    choices = [_Change(_KERNELS[other], {**simulated, "target": other.value})]
    if any(refusal.rule == FLOAT_IS_ALLOWED.text for plan in state.plans for refusal in plan.refusals.values()):
        choices.append(_HALF_PRECISION)
    if len(state.options.cores) < RKNPU_CORES and chip.runs_jobs_at_once:
        choices.append(_ALL_CORES)
    for count in range(1, len(choices) + 1):
        yield from combinations(choices, count)
    if state.options.policy != "fast":
        yield (_DEFAULT_POLICY,)


def _plan(model: Path, given: DelegateOptions, state: DelegateState, choices: _Choices) -> Alternative | None:
    """Let a new delegate plan the model. Returns None if it fails with these options.

    It is always a simulated one, so that a board never runs a program that its owner has not chosen.
    """
    options = {**given, **{key: value for choice in choices for key, value in choice.options.items()}}
    is_same_kernel = not any("target" in choice.options for choice in choices)
    device = {"device": "sim", "chip": state.options.chip.name}
    device |= {"target": state.target.value} if is_same_kernel else {}
    with redirect_stderr(io.StringIO()):  # its notices would be taken for those of the user's own plan
        try:
            delegate = load_quietly({**options, **device})
            other = state_of(delegate)
            if is_same_kernel:
                other.options = replace(other.options, times=state.options.times)  # which a board may have measured
            open_model(model, [delegate], kernels=Kernels.BUILT_IN)
        except PydelegateError:
            return None
    report = report_plans("", plans_of(other))
    return Alternative(
        choices=tuple(choice.name for choice in choices),
        options=";".join(f"{key}:{value}" for key, value in options.items()),
        clock_mhz=report.clock_mhz,
        partitions=report.partitions,
        estimated_total_ms=report.estimated_total_ms,
    )
