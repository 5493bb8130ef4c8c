"""Decides what a plan does without after each kind of failure, and puts that into words."""

from collections.abc import Collection

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.passes.schedule import SEVERAL_CORES
from pydelegate.driver.base import Dispatch
from pydelegate.node_lists import spell_nodes
from pydelegate.npu.abi import RKNPU_CORE_GROUPS
from pydelegate.npu.chip import Chip
from pydelegate.npu.commands import KernelDriver
from pydelegate.program import Program
from pydelegate.verify.verdicts import Failure, Outcome, Subject, Workaround

CURE_FOR_A_CORE = (
    "cut the power, which a reboot does not, and then run `pydelegate doctor`. "
    "A core that stays dead needs another kernel, or to be disabled in the device tree; dmesg names it"
)
_VERBS = {
    Outcome.WRONG: "gave wrong values",
    Outcome.HUNG: "hung",
    Outcome.DEAD: "is dead: it does not even finish a plain copy",
    Outcome.SKIPPED: "matches one that hung",
    Outcome.REFUSED: "was refused by the kernel",
    Outcome.OUR_FAULT: "is refused by our own simulator",
}


def describe(failure: Failure) -> str:
    verb = _VERBS[failure.outcome]
    if failure.subject is Subject.LAYER:
        return f"a layer of node {failure.nodes[0]} {verb}, with the strategies {', '.join(failure.strategies)}"
    if failure.subject is Subject.WHOLE_RUN:
        return f"the whole run of nodes {spell_nodes(failure.nodes)} {verb}"
    core = "one of the cores" if failure.core is None else f"core {failure.core}"
    where = f" in a layer with the strategies {', '.join(failure.strategies)}" if failure.strategies else ""
    return f"{core} {verb}{where}"


def work_around(failure: Failure, own: Workaround, board: Workaround, program: Program, dispatch: Dispatch) -> None:
    """Add what avoids the failure to the plan's `own` workaround, or to the one for every plan on the `board`.

    A core or a whole run that hung goes against the board, so that other models spend no hang on it.
    """
    own.failures.append(failure)
    why, scope = describe(failure), board if failure.outcome in (Outcome.HUNG, Outcome.DEAD) else own
    if failure.subject is Subject.LAYER:
        _avoid_layer(own, failure)
    elif failure.subject is Subject.CORE and failure.core is not None:
        scope.cores[failure.core] = why
    elif failure.subject is Subject.CORE:
        own.nodes |= dict.fromkeys(program.nodes, why)
    elif failure.outcome == Outcome.OUR_FAULT and any(program.job_cores):  # most likely a race
        own.strategies[SEVERAL_CORES.name] = why
    elif program.target == KernelDriver.RKNPU and not dispatch.plain:
        scope.ping_pong = why
        if scope is board and any(program.job_cores):  # there are too few hangs to try one cure at a time
            scope.strategies[SEVERAL_CORES.name] = why
    elif any(program.job_cores):
        scope.strategies[SEVERAL_CORES.name] = why
    else:
        own.nodes |= dict.fromkeys(program.nodes, why)


def _avoid_layer(workaround: Workaround, failure: Failure) -> None:
    """Turn off a suspected strategy that another can replace. When none is left, send the layer's node to the CPU."""
    node, why = failure.nodes[0], describe(failure)
    if node in workaround.nodes:
        return
    names = [name for name in failure.suspects if STRATEGIES[name].otherwise]
    if names:
        if failure.outcome not in (
            Outcome.HUNG,
            Outcome.SKIPPED,
        ):  # try one at a time, since a wrong guess costs only a compile
            names = [next((name for name in names if name in workaround.strategies), names[0])]
        workaround.tried[node] = [*workaround.tried.get(node, []), *names]
        workaround.strategies = dict.fromkeys(names, why) | workaround.strategies
        return
    workaround.nodes[node] = why
    for name in set(workaround.tried.pop(node, ())).difference(*workaround.tried.values()):
        del workaround.strategies[name]  # it was not to blame


def usable_cores(
    kernel: KernelDriver, chosen: tuple[int, ...], failed: Collection[int], chip: Chip
) -> tuple[int, ...] | None:
    """Return the sound cores that are nearest to the user's choice, or None if no core is left.

    No choice becomes one sound core, since the kernel would use a failed one too. rocket cannot avoid one.
    """
    if failed and kernel == KernelDriver.ROCKET:
        return None
    if not failed or (chosen and set(chosen).isdisjoint(failed)):
        return chosen
    groups = [group for group in RKNPU_CORE_GROUPS if set(group) <= set(chosen) - set(failed)]
    singles = [(core,) for core in (*chosen, *range(chip.cores)) if core not in failed]
    return max(groups + singles, key=len, default=None)


def turned_off(workaround: Workaround) -> dict[str, str]:
    """Name each thing that is done without, with its reason."""
    found = {f"strategy {name}": why for name, why in workaround.strategies.items()}
    found |= {f"core {core}": why for core, why in sorted(workaround.cores.items())}
    found |= {"ping-pong": workaround.ping_pong} if workaround.ping_pong else {}
    for why in dict.fromkeys(workaround.nodes.values()):
        nodes = [node for node, reason in workaround.nodes.items() if reason == why]
        found[f"the NPU for {'nodes' if len(nodes) > 1 else 'node'} {spell_nodes(nodes)}"] = why
    return found


def summary(workaround: Workaround) -> str:
    """Say in one line what failed, and what is done without."""
    layers = [failure for failure in workaround.failures if failure.subject is Subject.LAYER]
    causes = [describe(failure) for failure in workaround.failures if failure not in layers]
    if layers:
        nodes = {failure.nodes[0] for failure in layers}
        verbs = " or ".join(dict.fromkeys(_VERBS[failure.outcome] for failure in layers))
        names = ", ".join(sorted({name for failure in layers for name in failure.strategies}))
        where = f"node {spell_nodes(nodes)}" if len(nodes) == 1 else f"each of nodes {spell_nodes(nodes)}"
        causes.append(f"a layer of {where} {verbs}, with the strategies {names}")
    without = turned_off(Workaround(workaround.strategies, {}, workaround.cores, workaround.ping_pong))
    cures = [f"Turned off: {', '.join(without)}"] if without else []
    cures += [f"Nodes on the CPU: {spell_nodes(workaround.nodes)}"] if workaround.nodes else []
    return ". ".join(["; ".join(dict.fromkeys(causes or without.values())), *cures])
