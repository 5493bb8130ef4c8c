"""Lists the register streams in a model as we compile it, in a capture, or in a .rknn file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydelegate.errors import InputError
from pydelegate.host.model import FILE_IDENTIFIER, check_model
from pydelegate.npu.chip import RK3588, Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.cores import submits
from pydelegate.options import resolve_options
from pydelegate.streams import rknn
from pydelegate.streams.capture import load_capture
from pydelegate.streams.listing import ListedTask, list_job
from pydelegate.tools.jobs import DelegateOptions, capture_jobs, capture_target, check_capture_chip, program_jobs
from pydelegate.tools.session import plan_for_npu
from pydelegate.tools.wording import why_nothing_is_delegated


@dataclass(frozen=True)
class ListedJob:
    name: str
    multi_core: bool  # a .rknn file repeats its work in lists for other cores, and for several
    tasks: tuple[ListedTask, ...]
    core: int | None = None  # in a model or a capture, where it starts together with other jobs


@dataclass(frozen=True)
class RknnCounts:
    single_core_tasks: int
    single_core_commands: int
    tasks_per_list: tuple[int, ...]
    distinct_tasks: int  # lists may share a task's commands
    command_blob_bytes: int
    operators: tuple[str, ...]


@dataclass(frozen=True)
class Disassembly:
    file: str
    producer: str
    note: str
    target: KernelDriver
    jobs: tuple[ListedJob, ...]
    rknn: RknnCounts | None = None
    chip: str = RK3588.name

    @property
    def tasks(self) -> list[ListedTask]:
        return [task for job in self.jobs for task in job.tasks]

    @property
    def single_core_tasks(self) -> list[ListedTask]:
        return [task for job in self.jobs if not job.multi_core for task in job.tasks]


def disassemble(path: Path, options: DelegateOptions | None = None) -> Disassembly:
    return disassemble_all([Path(path)], options or {})[0]


def disassemble_all(paths: Sequence[Path], options: DelegateOptions) -> list[Disassembly]:
    """List the streams of several files. Every file is checked before any model is compiled."""
    resolve_options(options)
    stored = [_stored_streams(path, options) for path in paths]
    return [listing or _model(path, options) for path, listing in zip(paths, stored, strict=True)]


def _stored_streams(path: Path, options: DelegateOptions) -> Disassembly | None:
    """List a capture or a .rknn file, whichever its first bytes say it is. Returns None for a model."""
    try:
        with path.open("rb") as file:
            if not file.seekable():
                raise InputError(f"{path} is a pipe; save it as a file")
            head = file.read(FILE_IDENTIFIER.stop)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if head[FILE_IDENTIFIER] == b"TFL3":
        check_model(path)
        return None
    if head.startswith(b"PK"):
        return _capture(path, options)
    if head.startswith(rknn.MAGIC):
        return _rknn(path)
    raise InputError(f"{path} is not a TFLite model, a capture or a .rknn file" if head else f"{path} is empty")


class _JobToList(NamedTuple):
    name: str
    streams: Sequence[Sequence[int]]
    labels: Sequence[str]  # for each task
    core: int | None = None
    multi_core: bool = False


def _jobs(jobs: Iterable[_JobToList], target: KernelDriver, chip: Chip) -> tuple[ListedJob, ...]:
    listed, count = [], 0
    for name, streams, labels, core, multi_core in jobs:
        listed.append(ListedJob(name, multi_core, list_job(streams, labels, target, count, chip), core))
        count += len(streams)
    return tuple(listed)


def _places(cores: Sequence[int]) -> Iterator[tuple[str, int | None]]:
    """Yield each job's name, and its core if it shares a submit."""
    for stage, submit in enumerate(submits(cores)):
        for index in submit:
            if len(submit) > 1:
                yield f"job {index} (stage {stage}, core {cores[index]} of {len(submit)})", cores[index]
            else:
                yield f"job {index} (stage {stage}, one core)" if any(cores) else f"job {index}", None


def _model(path: Path, options: DelegateOptions) -> Disassembly:
    _, plans = plan_for_npu(path, options)
    target, chip = plans[0].settings.target.kernel, plans[0].settings.target.chip
    jobs, parts = [], [part for plan in plans for part in plan.partitions]
    for number, part in enumerate(parts):
        names = {operation.index: f"{operation.op} {operation.index}" for operation in part.operations}
        program = part.program
        for job, streams, (name, core) in zip(
            program.jobs, program_jobs(program), _places(program.job_cores), strict=True
        ):
            nodes = [" + ".join(names[node] for node in task.nodes) or "receipt" for task in job.tasks]
            jobs.append(_JobToList(f"partition {number}, {name}", streams, nodes, core))
    note = why_nothing_is_delegated(plans) or ""
    return Disassembly(str(path), "pydelegate", note, target, _jobs(jobs, target, chip), chip=chip.name)


def _capture(path: Path, options: DelegateOptions) -> Disassembly:
    capture = load_capture(path)
    check_capture_chip(path, capture, options)
    target = capture_target(capture, options)
    places = zip(capture_jobs(capture), _places(capture.job_cores), strict=True)
    jobs = [_JobToList(name, job, [""] * len(job), core) for job, (name, core) in places]
    return Disassembly(
        str(path), capture.producer, capture.note, target, _jobs(jobs, target, capture.chip), chip=capture.chip.name
    )


def _rknn(path: Path) -> Disassembly:
    try:
        model = rknn.read_rknn(path.read_bytes())
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    jobs = [
        _JobToList(name, [task.words for task in tasks], [task.operator for task in tasks], multi_core=number > 0)
        for number, (name, tasks) in enumerate(zip(model.list_names, model.lists, strict=True))
        if tasks
    ]
    counts = RknnCounts(
        single_core_tasks=len(model.lists[0]),
        single_core_commands=sum(len(task.words) for task in model.lists[0]),
        tasks_per_list=tuple(map(len, model.lists)),
        distinct_tasks=len({task.offset for tasks in model.lists for task in tasks}),
        command_blob_bytes=model.command_blob_bytes,
        operators=model.operators,
    )
    note = "The file holds offsets; the addresses shown are one way to lay it out."
    listed = _jobs(jobs, KernelDriver.RKNPU, model.chip)
    producer = f"rknn-toolkit2 {model.compiler}"
    return Disassembly(str(path), producer, note, KernelDriver.RKNPU, listed, counts, model.chip.name)
