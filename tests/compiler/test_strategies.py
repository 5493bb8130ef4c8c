"""Every strategy has evidence and cases that use it, and can be turned off."""

from functools import cache

import pytest

from pydelegate.compiler import compile_nodes, plan_graph
from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.refusals import STRATEGY_IS_ON
from pydelegate.compiler.settings import Settings
from pydelegate.compiler.strategy import Proof
from pydelegate.compiler.target import Target
from pydelegate.npu.commands import KernelDriver
from pydelegate.npu.decode import load_job
from pydelegate.streams.capture import load_capture
from pydelegate.tools.jobs import capture_jobs
from pydelegate.verify.cases import CASES, CASES_BY_STRATEGY
from synthetic.graphs import model_of
from tests.support.running import TARGETS, assert_matches_reference, delegated, registers_of
from tests.support.shared import SHARED, needs_shared, shared_files


def used_by(program):
    return {name for task in program.tasks for name in task.strategies}


def settings_for(case, target, *turned_off):
    return Settings(
        Target.of(KernelDriver(target), case.without | set(turned_off)),
        "all",
        True,
        case.cores if target == "rknpu" else 1,
    )


@cache
def program_of(case, target):
    graph = CASES[case].graph()
    return compile_nodes(graph, range(len(graph.operations)), settings_for(CASES[case], target))


@cache
def run_by_doctor(target):
    return set().union(*(used_by(program_of(case, target)) for case in CASES))


@pytest.mark.parametrize("name", CASES_BY_STRATEGY)
def test_a_strategy_has_evidence_and_each_of_its_cases_uses_it(name):
    assert STRATEGIES[name].evidence and CASES_BY_STRATEGY[name]
    for case in CASES_BY_STRATEGY[name]:
        assert CASES[case.name] is case, "another case has this name"
        assert any(name in used_by(program_of(case.name, target)) for target in TARGETS), case.name


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("case", CASES)
def test_a_case_gives_what_tflite_gives(case, target):
    graph = CASES[case].graph()
    floats = graph.outputs[0].dtype == "float32"
    cores = "0,1,2" if settings_for(CASES[case], target).cores > 1 else "auto"
    assert_matches_reference(model_of(graph), 2**-5 if floats else 2, target=target, fp16=1, cores=cores)


@pytest.mark.litert  # tflite-runtime cannot load some recent models
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("path", shared_files("corpus/*/*.tflite"))
def test_the_corpus_uses_only_strategies_that_doctor_runs(path, target):
    for partition in delegated(path, target=target, policy="all", fp16=1)[1].partitions:
        assert all(task.strategies for task in partition.program.tasks if task.nodes)
        assert used_by(partition.program) <= run_by_doctor(target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", STRATEGIES)
def test_without_a_strategy_another_serves_or_the_cpu(name, target):
    strategy = STRATEGIES[name]
    for case in (case for case in CASES_BY_STRATEGY[strategy.name] if name in used_by(program_of(case.name, target))):
        plan = plan_graph(case.graph(), settings_for(case, target, name))
        assert not any(name in used_by(partition.program) for partition in plan.partitions)
        assert {refusal.rule for refusal in plan.refusals.values()} == (
            set() if strategy.otherwise else {STRATEGY_IS_ON.text}
        )


def narrow_settings(tasks):
    """The values of the fields that choose a mode or a step. Shifts and counts of banks are plain numbers."""
    return {
        (str(register), name, field.read(value))
        for task in tasks
        for register, value in task.values.items()
        for name, field in register.fields.items()
        if field.mask < 64 and not any(word in name for word in ("shift", "bank", "truncate"))
    }


# Published board results that no capture holds.
REPORTED = {
    *(("CNA.CONV_CON3", f"deconv_{axis}_stride", field) for axis in "xy" for field in (3, 7)),
    *(("CNA.PAD_CON0", side, 3) for side in ("pad_top", "pad_left")),
    *(("CNA.WEIGHT_SIZE2", side, 6) for side in ("weight_height", "weight_width")),
    *(("PPU.POOLING_KERNEL_CFG", side, 4) for side in ("kernel_height", "kernel_width")),
    *(("PPU.POOLING_PADDING_CFG", f"pad_{side}", 2) for side in ("top", "left", "bottom", "right")),
}


@needs_shared
def test_a_value_that_nobody_has_shown_is_set_only_by_a_strategy_that_says_so():
    jobs = (job for path in SHARED.glob("captures/**/*.npz") for job in capture_jobs(load_capture(path)))
    shown = REPORTED | narrow_settings(task for job in jobs for task in load_job(job))
    unproven = {name for name, strategy in STRATEGIES.items() if strategy.proof == Proof.NONE}
    for program in (program_of(case, target) for case in CASES for target in TARGETS):
        registers = (task for job in registers_of(program) for task in job)
        claimed = (task for task, made in zip(registers, program.tasks, strict=True) if not made.strategies & unproven)
        assert narrow_settings(claimed) - shown == set()
