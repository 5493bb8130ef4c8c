"""What one delegate knows, for itself and for the commands that report on it."""

from dataclasses import dataclass, field
from typing import Any

from pydelegate.compiler.plan import Plan
from pydelegate.delegate.record import PlanRecord
from pydelegate.npu.commands import KernelDriver
from pydelegate.options import Options
from pydelegate.verify.verdicts import BoardIdentity


@dataclass(eq=False)
class DelegateState:
    options: Options
    target: KernelDriver
    simulated: bool
    in_process: bool  # false under `emulate`, whose own options choose the engine
    board: BoardIdentity | None = None  # of a device that programs are checked on
    turned_off: dict[str, str] = field(default_factory=dict)  # what failed the check, and how
    notices: set[str] = field(default_factory=set)  # those that have been given, and need not be again
    reports_idle: bool = True  # says when a model stays on the CPU; the commands do that in their own way
    compile_seconds: float = 0.0  # reading the graph, compiling, checking and loading
    invoke_seconds: float = 0.0  # inside the delegate's kernels, device time included
    device_seconds: float = 0.0
    overflows: int = 0  # runs of a partition that half precision could not hold, and the CPU did again
    # Only the interpreter that was planned last is kept, or a long-lived delegate would collect every model.
    last_interpreter: int = 0
    records: dict[int, PlanRecord] = field(default_factory=dict)  # by the address of the subgraph's context

    @property
    def plans(self) -> list[Plan]:
        """A plan for each subgraph, the main one first."""
        return [record.plan for record in self.records.values()]


live_states: dict[int, DelegateState] = {}  # by the address of the TfLiteDelegate


def state_of(delegate: Any) -> DelegateState:
    """Return the state behind what `pydelegate.load` or TFLite's `load_delegate` returned."""
    return live_states[delegate._get_native_delegate_pointer()]
