"""Why a node stays on the CPU: the rules that it can break, and the errors that carry the news."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import TracebackType

from pydelegate.graph import Operation
from pydelegate.npu.chip import Chip
from pydelegate.npu.fields import FieldOverflowError

MAX_PROGRAM_BYTES = 1 << 31  # half of the NPU's address space
MAX_PROGRAM_TASKS = 1 << 16  # seconds of NPU time for starting them alone, and of ours for compiling them
MAX_PIECES = 1024  # of one irregular operation; past this its tasks' overheads lose to any CPU


class OnlyInTheMiddle(str):
    """Advice that is not worth following at the start or the end of a model. plan/advice.py settles it."""


@dataclass(frozen=True)
class Refusal:
    rule: str  # what must hold; the same text for every node that breaks it
    value: str  # what this node has instead
    advice: str  # what the user can change

    def __str__(self) -> str:
        return f"{self.value}. Rule: {self.rule}"


class CompileError(Exception):
    """The node at hand cannot be compiled."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal
        self.culprits: tuple[int, ...] = ()  # earlier nodes that are to blame in its place


class PartitionError(CompileError):
    """No one node is at fault: together they are too much."""


class NodesError(Exception):
    """Some nodes of a partition cannot be compiled."""

    def __init__(self, refusals: Mapping[int, Refusal]) -> None:
        super().__init__("; ".join(f"node {index}: {refusal}" for index, refusal in refusals.items()))
        self.refusals = refusals


Check = Callable[[Operation, Chip], str | None]


@dataclass(frozen=True)
class Rule:
    text: str
    advice: str
    check: Check | None = None  # gives the offending value; None for a limit that only compiling can find

    def refusal(self, value: str) -> Refusal:
        return Refusal(self.text, value, self.advice)

    def error(self, value: str) -> CompileError:
        return CompileError(self.refusal(value))


def rule(advice: str) -> Callable[[Callable[[Operation], str | None]], Rule]:
    """Make a rule of a function that returns the offending value. Its docstring is the rule's text, for reports."""
    return lambda check: Rule(_text_of(check), advice, lambda op, _: check(op))


def chip_rule(advice: str) -> Callable[[Check], Rule]:
    """Make a rule of a function that also needs the chip's limits."""
    return lambda check: Rule(_text_of(check), advice, check)


def _text_of(check: Callable[..., object]) -> str:
    return " ".join((check.__doc__ or check.__name__).split())


FIELDS_FIT = Rule(
    "Every size, scale and bias fits its register field.",
    "Check the layer's quantisation ranges; scales this far apart usually mean a poor calibration.",
)
PROGRAM_FITS = Rule("A partition takes at most 2 GiB of NPU memory and 65536 tasks.", "Use a smaller input or batch.")
WINDOW_FITS = Rule(
    "Two kernels and the input of one output pixel fit the 384 KiB convolution buffer together. On the RK3576, "
    "a dense kernel has at most 5600 weights.",
    "Use fewer input channels, a smaller kernel or less dilation.",
)
FEW_PIECES = Rule(
    "An irregular resize, a padded average or a stride past 7 takes at most 1024 pieces.",
    "Use a whole-number factor, a smaller stride or VALID padding.",
)
RELAYOUT_PAYS = Rule(
    "Moving a tensor into the order that its reader needs takes at most 16 MiB of weights, and 16 times its own size.",
    "Transpose before flattening and not after it, or use a multiple of 16 channels.",
)
STRATEGY_IS_ON = Rule(
    "No strategy that the node needs is turned off.", "Run `pydelegate doctor`, and send us its report."
)
HAS_EVIDENCE = Rule(
    "Each strategy that the node needs has evidence on the chip. On the RK3576 none has that works in half precision.",
    OnlyInTheMiddle("Replace it with operations that this chip supports."),
)
HALF_PRECISION_IS_SAFE = Rule(
    "Half precision stays off on the RK3576, whatever the option fp16 says.",
    "Convert the model with full 8-bit quantisation.",
)
NO_FAULT = Rule("The compiler handles the node without a fault.", "Please report this model to us.")


def without_half_precision(chip: Chip) -> Refusal:
    return HALF_PRECISION_IS_SAFE.refusal(f"it needs half precision, and on the {chip} {chip.half_precision_risk}")


def check_task_count(tasks: int, of_one_node: bool) -> None:
    if tasks > MAX_PROGRAM_TASKS:
        refusal = PROGRAM_FITS.refusal(f"it needs over {MAX_PROGRAM_TASKS} tasks")
        raise CompileError(refusal) if of_one_node else PartitionError(refusal)


def refusal_for(error: Exception) -> Refusal:
    """Turn any error into a reason to decline: a model that runs on the CPU must not fail because of us."""
    if isinstance(error, CompileError):
        return error.refusal
    if isinstance(error, FieldOverflowError):
        return FIELDS_FIT.refusal(str(error))
    return NO_FAULT.refusal(f"{type(error).__name__}: {error}")


class Blame:
    """Pins whatever goes wrong on a node, and lets the pass go on, so that one try finds all the nodes that fail."""

    def __init__(self) -> None:
        self.refusals: dict[int, Refusal] = {}
        self._nodes: Iterable[int] = ()

    def on(self, nodes: tuple[int, ...]) -> "Blame":
        """Blame the errors of a `with` block on the first of these nodes, since the others may do without it."""
        self._nodes = nodes[:1]
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> bool:
        if not isinstance(error, Exception) or isinstance(error, PartitionError) or not self._nodes:
            return False
        culprits = error.culprits if isinstance(error, CompileError) else ()
        for node in culprits[:1] or self._nodes:
            self.refusals.setdefault(node, refusal_for(error))
        return True

    def settle(self) -> None:
        if self.refusals:
            raise NodesError(self.refusals)
