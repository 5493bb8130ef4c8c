"""Opens a model with the delegate, as a user's program would, and finds options that put it on the NPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydelegate
from pydelegate.compiler.plan import Plan
from pydelegate.delegate import DelegateState, state_of
from pydelegate.delegate.notices import notify
from pydelegate.graph import Graph
from pydelegate.host.model import Kernels, check_model, open_model
from pydelegate.options import environment_options
from pydelegate.tools.jobs import DelegateOptions

Progress = Callable[[int, int], None]  # told how many rounds are done, and how many there are

# The least first: policy:all leaves the arithmetic as it is.
_ADDITIONS = ({"policy": "all"}, {"fp16": "1"}, {"fp16": "1", "policy": "all"})


@dataclass(frozen=True)
class DelegatedModel:
    interpreter: Any
    state: DelegateState

    @property
    def plans(self) -> list[Plan]:
        return plans_of(self.state)


def plans_of(state: DelegateState) -> list[Plan]:
    """Return the plan of each subgraph. There is one even for a model without operations."""
    return state.plans or [Plan(Graph((), ()), state.options.settings(state.target), (), {})]


def load_quietly(options: DelegateOptions) -> Any:
    """Load a delegate that leaves it to the command to say that a model stays on the CPU."""
    delegate = pydelegate.load(**options)
    state_of(delegate).reports_idle = False
    return delegate


def open_delegated(
    model: Path, options: DelegateOptions | None, before: Sequence[Any] = (), **arguments: Any
) -> DelegatedModel:
    """Open a model with a new delegate, which follows those in `before`. `arguments` are `open_model`'s."""
    delegate = load_quietly(options or {})
    return DelegatedModel(open_model(model, [*before, delegate], **arguments), state_of(delegate))


def planned(model: Path, options: DelegateOptions | None) -> DelegateState:
    """Let a new delegate plan a model, and return what it then knows."""
    check_model(model)
    return open_delegated(model, options, kernels=Kernels.BUILT_IN).state


def plan_model(model: Path, options: DelegateOptions | None) -> list[Plan]:
    """Return what the delegate decides for each subgraph."""
    return plans_of(planned(model, options))


def options_to_add(model: Path, options: DelegateOptions, state: DelegateState) -> dict[str, str]:
    """Find the least options that put a small or float model on the NPU, and announce them on stderr.

    `state` has planned the model under `options`. Returns no options if it has claimed a node, if the user has set
    `policy` or `fp16`, or if nothing helps. Nor does a board that has failed the check get more to try.
    """
    is_chosen = not {"policy", "fp16"}.isdisjoint({**environment_options(), **options})
    if is_chosen or state.turned_off or _share_on_npu(state.plans):
        return {}
    best: dict[str, str] = {}
    best_share = 0.0
    for added in _ADDITIONS:
        tried = planned(model, {**options, **added, "verbose": "0"})
        if (share := _share_on_npu(tried.plans)) > best_share:
            best, best_share = added, share
        if share > 0.5 or tried.turned_off:
            break
    if best:
        spelt = ";".join(f"{key}:{value}" for key, value in best.items())
        notify(f'by default this model stays on the CPU; using -o "{spelt}" to put it on the NPU')
    return dict(best)


def plan_for_npu(model: Path, options: DelegateOptions) -> tuple[dict[str, str], list[Plan]]:
    """Plan a model, with `options_to_add` if it needs any. Returns those and the plans."""
    state = planned(model, options)
    added = options_to_add(model, options, state)
    return added, plan_model(model, {**options, **added}) if added else plans_of(state)


def _share_on_npu(plans: Sequence[Plan]) -> float:
    """Weigh each node by its MACs, and by one more, so that a model without MACs has a share too."""
    claimed = sum(op.macs + 1 for plan in plans for part in plan.partitions for op in part.operations)
    return claimed / max(sum(op.macs + 1 for plan in plans for op in plan.graph.operations), 1)
