"""Writes the manual's pages of operations and of strategies into the given folder, for `make docs`."""

import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from pydelegate.compiler.catalogue import STRATEGIES
from pydelegate.compiler.evidence import evidence_on
from pydelegate.compiler.frontend.reading import COMMON_RULES
from pydelegate.compiler.ops import SUPPORTS
from pydelegate.compiler.ops.support import Support
from pydelegate.compiler.plan.partition import PARTITION_RULES
from pydelegate.compiler.refusals import Rule
from pydelegate.compiler.rewrites.fusion import FUSED_BOUND
from pydelegate.compiler.strategy import Proof
from pydelegate.npu.chip import RK3576

_INTRODUCTION = f"""\
# Operations

This page is generated from the compiler's rules by `make docs`. A node that breaks a rule stays on the CPU, and
`pydelegate partition MODEL` names the rule and the offending value.

The **bound** is the largest difference from TFLite's reference kernel on the same inputs, in quantisation steps,
as measured on the simulator. A convolution that is fused with an addition stays within {FUSED_BOUND} steps; where
the scales would not allow that, it is not fused. One that is fused with a function rounds its result as TFLite does,
to within one step, and the function's bound then holds for that rounded value. Boards disagree on how ties round, so no
result is promised bit for bit on silicon.

Every operation takes uint8 and int8, and with `fp16:1` float32 and int16, which run in half precision. So do
hybrid layers, whose weights are int8 or int4. [Accuracy](accuracy.md) says what a step of a float is.
"""

_CHAINS = """
## Chains that stand for one operation

| What the exporter writes | What runs |
|---|---|
| SHAPE, and arithmetic on its result, such as STRIDED_SLICE and PACK | Nothing: the compiler works it out |
| Reshapes and TILEs that repeat rows or columns, as for Keras's UpSampling2D | RESIZE_NEAREST_NEIGHBOR |
| SPACE_TO_BATCH_ND, a convolution and BATCH_TO_SPACE_ND, in one or two dimensions | A dilated convolution |
| Means, squares, a root and products, in any order that amounts to a layer norm or an RMS norm | layer norm |

Reports give a chain's time and error at its last node. Where the operation breaks a rule, each node is judged alone."""

_STRATEGIES = """\
# Strategies

This page is generated from the compiler's strategies by `make docs`.

A strategy is one way to lower something. Each task knows the strategies that made it, and `pydelegate doctor` runs
cases for each. When one is turned off, the last column serves in its place. We have run none on a board: the evidence
says why we expect it to work. "The vendor's streams" are the output of Rockchip's compiler, which our simulator
reproduces.

Evidence is for modes, and not for every number. Multipliers, shifts, offsets, addresses and sizes take any value that
their fields and the [hazards](hazards.md) allow."""

_RK3576 = """\
## On the RK3576

The evidence above is the RK3588's. The RK3576 uses only the strategies below, which `compiler/evidence.py` lists.
Without the others, what their last column names serves in their place."""

_PROOFS = {
    Proof.BOARD: "Run on boards by others",
    Proof.VENDOR: "Emitted by Rockchip's compiler",
    Proof.COMBINED: "Proven modes, in a combination that nobody has shown",
    Proof.NONE: "Values that no capture or board result shows",
}


def _summary_row(support: Support) -> str:
    return f"| {', '.join(support.ops)} | {support.bound} |"


def _listed(rules: Iterable[Rule]) -> list[str]:
    return [f"- {rule.text}" for rule in rules]


def _section(support: Support) -> Iterator[str]:
    yield f"\n### {', '.join(support.ops)}\n\n{support.lowering}"
    if rules := support.first_rules + support.rules:
        yield from ("", *_listed(rules))


def _strategies(proof: Proof) -> Iterator[str]:
    yield f"\n## {_PROOFS[proof]}\n\n| Strategy | What it does | Evidence | Otherwise |\n|---|---|---|---|"
    for each in (strategy for strategy in STRATEGIES.values() if strategy.proof == proof):
        otherwise = f"`{each.otherwise}`" if each.otherwise in STRATEGIES else each.otherwise or "The CPU"
        yield f"| `{each.name}` | {each.what} | {each.evidence} | {otherwise} |"


def _on_rk3576() -> Iterator[str]:
    yield f"\n{_RK3576}\n\n| Strategy | Kind of evidence | Evidence |\n|---|---|---|"
    found = {name: evidence for name, each in STRATEGIES.items() if (evidence := evidence_on(RK3576, each))}
    for name, evidence in sorted(found.items(), key=lambda item: item[1].proof):
        yield f"| `{name}` | {_PROOFS[evidence.proof]} | {evidence.text} |"


def operations_page() -> str:
    lines = [_INTRODUCTION, "| Operation | Bound |", "|---|---|", *map(_summary_row, SUPPORTS), _CHAINS]
    lines += ["\n## Rules for every operation\n", *_listed(COMMON_RULES + PARTITION_RULES), "\n## Each operation"]
    lines += [line for support in SUPPORTS for line in _section(support)]
    return "\n".join(lines) + "\n"


def strategies_page() -> str:
    lines = [_STRATEGIES, *(line for proof in Proof for line in _strategies(proof)), *_on_rk3576()]
    return "\n".join(lines) + "\n"


PAGES = {"reference/operations.md": operations_page, "internals/strategies.md": strategies_page}


if __name__ == "__main__":
    for name, page in PAGES.items():
        Path(sys.argv[1], name).write_text(page())
