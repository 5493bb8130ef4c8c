"""Finds out what a machine has, and says what to do about each thing that it lacks."""

import importlib
import platform
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pydelegate
from pydelegate.delegate.devices import open_simulator, open_system
from pydelegate.doctor.answers import NOT_RUN, PASSED, Answer
from pydelegate.doctor.cores import ABSENT, CoreResult, worst_answers
from pydelegate.doctor.examination import Examination, examine
from pydelegate.driver.chip import npu_names, read_compatible
from pydelegate.driver.clocks import NpuStatus
from pydelegate.driver.device import Device
from pydelegate.driver.discovery import DeviceNode, NoNpuError, list_nodes
from pydelegate.driver.system import System
from pydelegate.errors import PydelegateError
from pydelegate.host.opencl import list_devices
from pydelegate.measure.board import clock_measurement
from pydelegate.npu.chip import Chip, chip_among
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.measurements import Measurement
from pydelegate.npu.timing import stock_timing
from pydelegate.options import Options
from pydelegate.verify.workarounds import CURE_FOR_A_CORE

OK, NOTE, PROBLEM = "ok", "note", "problem"


@dataclass(frozen=True)
class Finding:
    subject: str
    status: str
    found: str
    advice: str = ""


@dataclass(frozen=True)
class Checkup:
    """All that doctor reports. So that it can be shared, it names no user, host or path unless an error does."""

    pydelegate: str
    python: str
    kernel: str
    architecture: str
    compatible: list[str]
    nodes: list[DeviceNode]
    findings: list[Finding]
    chip: str | None
    target: KernelDriver | None  # of the device that gave the answers, if any did
    simulated: bool
    answers: list[Answer]  # one for each case: the worst of the cores that run jobs
    cores: list[CoreResult]
    turned_off: dict[str, str]  # for every model on this board, and why
    status: NpuStatus
    measurements: list[Measurement]
    virtual_clock: bool  # they are the times that a virtual board was given
    passed: bool


def check_machine(options: Options, system: System) -> tuple[Checkup, Path | None]:
    """Inspect and test the machine. Also returns the folder of the report on what failed, if anything did."""
    compatible, nodes = read_compatible(system), list_nodes(system)
    findings = [_attempt("runtime", _runtime), _attempt("library", _library), _chip(system, compatible)]
    findings += [_node(node) for node in nodes]
    device, opened = _open(replace(options, cores=()), system)  # each test names its own core
    findings += opened
    if device and device.chip.is_experimental:
        findings.append(Finding("support", NOTE, f"the {device.chip} is experimental", "please send us this output"))
    found = Examination()
    if device:
        with closing(device):
            needs_files = (
                device.target == KernelDriver.ROCKET and device.chip.runs_jobs_at_once and not device.in_process
            )
            found = examine(device.files() if needs_files else [device], options)
    elif chip_among(compatible) and not any(npu_names(system, each) for each in KernelDriver):
        findings += _kernel_without_driver()
    cores = found.cores
    findings += _status(found.status, device.target, device.chip) if device and not device.in_process else []
    findings += [_core(core, cores, device.target) for core in cores if device and core.core is not None]
    findings += _verdicts(found) if device and not device.in_process else []
    answers = worst_answers(cores)
    findings.append(_attempt("OpenCL", _opencl, NOTE))
    checkup = Checkup(
        pydelegate=pydelegate.__version__,
        python=platform.python_version(),
        kernel=platform.release(),
        architecture=platform.machine(),
        compatible=compatible,
        nodes=nodes,
        findings=findings,
        chip=device.chip.name if device else None,
        target=device.target if device else None,
        simulated=bool(device and device.simulated),
        answers=answers,
        cores=cores,
        turned_off=found.turned_off,
        status=found.status,
        measurements=found.measurements or (clock_measurement(device, found.status) if device else []),
        virtual_clock=bool(device and device.simulated and found.measurements),
        passed=all(f.status != PROBLEM for f in findings) and all(answer.result == PASSED for answer in answers),
    )
    return checkup, found.report


def _from_error(subject: str, status: str, error: Exception) -> Finding:
    """Make a finding of one of our messages, which give the cause, a semicolon, and what to do."""
    found, _, advice = str(error).partition("; ")
    return Finding(subject, status, found, advice)


def _attempt(subject: str, describe: Callable[[], str], failure: str = PROBLEM) -> Finding:
    try:
        return Finding(subject, OK, describe())
    except (PydelegateError, ImportError, OSError) as error:
        return _from_error(subject, failure, error)


def _runtime() -> str:
    runtime = importlib.import_module("pydelegate.host.runtime")
    return f"{runtime.name} {runtime.version}"


def _library() -> str:
    pydelegate.load(device="sim", engine="reference", cores="auto")
    return "TFLite loads the delegate"


def _opencl() -> str:
    return ", ".join(map(str, list_devices()))


def _chip(system: System, compatible: list[str]) -> Finding:
    if compatible:
        return Finding("chip", OK if chip_among(compatible) else NOTE, f"{compatible[-1]} on {compatible[0]}")
    if names := [name for target in KernelDriver for name in npu_names(system, target)]:
        return Finding(
            "chip", OK if chip_among(names) else NOTE, f"sysfs lists a {names[0]}; the device tree is hidden"
        )
    return Finding("chip", NOTE, f"{platform.machine()}, with no device tree")


def _kernel_without_driver() -> list[Finding]:
    if "Debian" not in platform.version():  # the kernel's own build, whatever system runs on it
        return []
    advice = "boot a kernel that has a driver: Armbian's edge kernel has rocket, and Rockchip's has rknpu"
    return [Finding("kernel", PROBLEM, "Debian builds its kernels without the NPU's driver, rocket", advice)]


def _core(core: CoreResult, cores: list[CoreResult], kernel: KernelDriver) -> Finding:
    subject = f"core {core.core}"
    if core.result == ABSENT:
        return Finding(subject, NOTE, "the kernel refuses jobs for it, so this chip has two cores")
    if core.result == NOT_RUN:
        return Finding(subject, NOTE, "the tests stopped before it had any")
    ran = [answer for answer in core.answers if answer.result != NOT_RUN]
    passed = sum(answer.result == PASSED for answer in ran)
    found = f"passed {passed} of {len(ran)} tests" if core.runs_jobs else ran[0].detail
    if core.result == PASSED:
        return Finding(subject, OK, found)
    # After a hang, the other cores have not been given the test that this one failed.
    failed = [index for index, answer in enumerate(core.answers) if answer.result not in (PASSED, NOT_RUN)]
    better = [other.core for other in cores if all(other.answers[index].result == PASSED for index in failed)]
    advice = [CURE_FOR_A_CORE] if core.is_dead else []
    if kernel == KernelDriver.ROCKET and (better or core.is_dead):
        advice.append("Models now run on the CPU, since rocket cannot keep jobs off a core")
    elif better:
        advice.append(f"The delegate now keeps off it; with verify:0, use the option cores:{better[0]}")
    return Finding(subject, PROBLEM, f"dead: {found}" if core.is_dead else found, ". ".join(advice))


def _verdicts(found: Examination) -> list[Finding]:
    hangs = f", and {found.cleared_hangs} hang(s) with them" if found.cleared_hangs else ""
    kept = Finding("verdicts", OK, f"the earlier ones are cleared{hangs}")
    if found.unkept:
        kept = Finding("verdicts", NOTE, f"cannot be kept: {found.unkept}", "give the option cache a folder")
    if found.unmeasured:
        return [kept, Finding("times", PROBLEM, found.unmeasured)]
    if found.unsound:
        return [kept, Finding("times", NOTE, f"not kept: {found.unsound}", "run doctor again while the NPU is idle")]
    return [kept, Finding("times", OK, "plans now go by those below")] if found.measurements else [kept]


def _status(status: NpuStatus, kernel: KernelDriver, chip: Chip) -> list[Finding]:
    findings = []
    if status.clock_mhz is not None:
        clock = f"{status.clock_mhz:g} MHz, of at most {status.highest_clock_mhz:g}"
        findings.append(Finding("clock", OK, f"{clock}; governor {status.governor or 'unknown'}"))
    elif kernel == KernelDriver.ROCKET:
        stock, top = (stock_timing(each, chip).clock_mhz for each in (kernel, KernelDriver.RKNPU))
        advice = f"stock rocket runs at {stock:g} MHz, of {top:g}; `multiplications` below shows this kernel's"
        findings.append(Finding("clock", OK, "fixed, and not reported", advice))
    if status.load_percent:
        load = ", ".join(f"core {core} {percent}%" for core, percent in enumerate(status.load_percent))
        findings.append(Finding("load", OK, f"{load}, before the tests"))
    return findings


def _node(node: DeviceNode) -> Finding:
    driver = f"driver {node.driver or 'unknown'} {node.version}".strip()
    usable = node.driver in list(KernelDriver) and not node.problem
    return Finding("node", OK if usable else NOTE, f"{node.path}: {driver}, {node.problem or 'may be opened'}")


def _open(options: Options, system: System) -> tuple[Device | None, list[Finding]]:
    findings = []
    try:
        if options.device != "sim":
            try:
                device = open_system(options, system)
                return device, [_npu(device)]
            except NoNpuError as error:
                if options.device == "npu":
                    raise
                findings.append(Finding("NPU", NOTE, str(error), "the delegate will use the simulator"))
        simulator = Finding("simulator", OK, f"{options.target} with the {options.engine} engine")
        return open_simulator(options), [*findings, simulator]
    except PydelegateError as error:
        subject = "simulator" if findings or options.device == "sim" else "NPU"
        return None, [*findings, _from_error(subject, PROBLEM, error)]


def _npu(device: Device) -> Finding:
    found = f"{device.node.path}, with {device.target} {device.node.version}{', virtual' if device.simulated else ''}"
    return Finding("NPU", OK, found)
