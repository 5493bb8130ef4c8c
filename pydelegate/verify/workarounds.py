"""What to do without after each kind of failure, and how to say so."""

from collections.abc import Collection, Sequence

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.passes.schedule import SEVERAL_CORES
from pydelegate.driver.base import Dispatch
from pydelegate.node_lists import spell_nodes
from pydelegate.npu.abi import RKNPU_CORE_GROUPS, RKNPU_CORES
from pydelegate.npu.commands import Target
from pydelegate.program import Program
from pydelegate.verify.verdicts import HUNG, REFUSED, SKIPPED, UNMODELLED, WRONG, Failure, Workaround

_VERBS = {
    WRONG: "gave wrong values",
    HUNG: "hung",
    SKIPPED: "is like what hung",
    REFUSED: "was refused by the kernel",
    UNMODELLED: "has settings that boards are known to get wrong",
}


def describe(failure: Failure) -> str:
    verb = _VERBS.get(failure.outcome, "failed")
    if failure.strategies:
        return f"a layer of node {failure.nodes[0]} {verb}, with the strategies {', '.join(failure.strategies)}"
    verb = _VERBS[HUNG] if failure.outcome == SKIPPED else verb
    if failure.nodes:
        return f"the whole run of nodes {spell_nodes(failure.nodes)} {verb}"
    strategies = f", with the strategies {', '.join(failure.suspects)}" if failure.suspects else ""
    return f"a job on {'the NPU' if failure.core is None else f'core {failure.core}'} {verb}{strategies}"


def work_around(
    workaround: Workaround, everywhere: Workaround, failures: Sequence[Failure], program: Program, dispatch: Dispatch
) -> None:
    """A hang of a core, or of a way to submit, is held against the whole board."""
    used = {name for task in program.tasks for name in task.strategies}
    for failure in failures:
        why, scope = describe(failure), everywhere if failure.outcome in (HUNG, SKIPPED) else workaround
        workaround.failures.append(failure)
        if failure.strategies:
            _avoid_layer(workaround, failure)
        elif not failure.nodes:  # an idle rknpu chooses core 0
            cores = [failure.core or 0] if program.target == Target.RKNPU else range(RKNPU_CORES)
            scope.cores |= dict.fromkeys(cores, why)
        elif program.target == Target.RKNPU and not dispatch.plain:
            scope.ping_pong = why
            if scope is everywhere and SEVERAL_CORES.name in used:  # there are too few hangs to try one at a time
                scope.strategies[SEVERAL_CORES.name] = why
        elif SEVERAL_CORES.name in used:
            scope.strategies[SEVERAL_CORES.name] = why
        else:
            workaround.nodes |= dict.fromkeys(failure.nodes, why)


def _avoid_layer(workaround: Workaround, failure: Failure) -> None:
    """Another strategy for its node, while there is one to try, and then the CPU for that node alone."""
    node, why = failure.nodes[0], describe(failure)
    if node in workaround.nodes:
        return
    names = [name for name in failure.suspects if STRATEGIES[name].otherwise]
    if names:
        if failure.outcome not in (HUNG, SKIPPED):  # a wrong guess then costs only a compile
            names = [next((name for name in names if name in workaround.strategies), names[0])]
        workaround.tried[node] = [*workaround.tried.get(node, []), *names]
        workaround.strategies = dict.fromkeys(names, why) | workaround.strategies
        return
    workaround.nodes[node] = why
    for name in set(workaround.tried.pop(node, ())).difference(*workaround.tried.values()):
        del workaround.strategies[name]  # it was not to blame


def usable_cores(chosen: tuple[int, ...], failed: Collection[int]) -> tuple[int, ...] | None:
    """The nearest to the user's choice, or None if no core is left. A busy kernel would choose a failed one too."""
    if not failed or (chosen and set(chosen).isdisjoint(failed)):
        return chosen
    groups = [group for group in RKNPU_CORE_GROUPS if set(group) <= set(chosen) - set(failed)]
    singles = [(core,) for core in (*chosen, *range(RKNPU_CORES)) if core not in failed]
    return max(groups + singles, key=len, default=None)


def turned_off(workaround: Workaround) -> dict[str, str]:
    """Each thing that is done without, and why."""
    found = {f"strategy {name}": why for name, why in workaround.strategies.items()}
    found |= {f"core {core}": why for core, why in sorted(workaround.cores.items())}
    found |= {"ping-pong": workaround.ping_pong} if workaround.ping_pong else {}
    for why in dict.fromkeys(workaround.nodes.values()):
        nodes = [node for node, reason in workaround.nodes.items() if reason == why]
        found[f"the NPU for node{'s' * (len(nodes) > 1)} {spell_nodes(nodes)}"] = why
    return found


def summary(workaround: Workaround) -> str:
    """For the one line on stderr."""
    layers = [failure for failure in workaround.failures if failure.strategies]
    causes = [describe(failure) for failure in workaround.failures if not failure.strategies]
    if layers:
        nodes = {failure.nodes[0] for failure in layers}
        verbs = " or ".join(dict.fromkeys(_VERBS.get(failure.outcome, "failed") for failure in layers))
        names = ", ".join(sorted({name for failure in layers for name in failure.strategies}))
        where = f"node {spell_nodes(nodes)}" if len(nodes) == 1 else f"each of nodes {spell_nodes(nodes)}"
        causes.append(f"a layer of {where} {verbs}, with the strategies {names}")
    without = turned_off(Workaround(workaround.strategies, {}, workaround.cores, workaround.ping_pong))
    cures = [f"Turned off: {', '.join(without)}"] if without else []
    cures += [f"Nodes on the CPU: {spell_nodes(workaround.nodes)}"] if workaround.nodes else []
    return ". ".join(["; ".join(dict.fromkeys(causes or without.values())), *cures])
