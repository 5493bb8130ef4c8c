"""Fits a rule's advice, which is the same for every node, to the node at hand."""

from dataclasses import replace
from functools import cache

from pydelegate import compiler
from pydelegate.compiler.ops.common import FLOAT_IS_ALLOWED, QUANTISE
from pydelegate.compiler.plan import Plan, Refusal
from pydelegate.compiler.plan.advice import with_placed_advice
from pydelegate.compiler.refusals import Rule
from pydelegate.graph import Operation, Tensor

HALF_PRECISION_PAYS = Rule(
    "Even in half precision, a node stays on the CPU where that makes the whole inference quicker.",
    "For speed under this kernel driver, leave it there. To free the CPU for other work, pass fp16:1;policy:all.",
)
NOT_QUANTISED = "Nothing: no conversion makes indices, sizes, flags or complex numbers 8-bit."


def with_sound_advice(plan: Plan) -> Plan:
    """Replace the advice that would not help. An option is named only if a plan with it claims the node."""

    @cache
    def in_half_precision(policy: str) -> Plan:
        return compiler.plan_graph(plan.graph, replace(plan.settings, fp16=True, policy=policy))

    def corrected(op: Operation, refusal: Refusal) -> Refusal:
        if refusal.rule == FLOAT_IS_ALLOWED.text and op.index in in_half_precision(plan.settings.policy).refusals:
            refusal = in_half_precision("all").refusals.get(op.index) or HALF_PRECISION_PAYS.refusal(refusal.value)
        if refusal.advice == QUANTISE and not any(map(_holds_real_numbers, op.outputs)):
            return replace(refusal, advice=NOT_QUANTISED)
        return refusal

    on_cpu = (op for op in plan.graph.operations if op.index in plan.refusals)
    refusals = {op.index: corrected(op, plan.refusals[op.index]) for op in on_cpu}
    return with_placed_advice(replace(plan, refusals=refusals))


def _holds_real_numbers(tensor: Tensor) -> bool:
    return "float" in tensor.dtype or tensor.scales.size > 0
