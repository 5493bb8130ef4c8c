"""What the DPU does with a convolution's sums: rescale and clamp them, or go on to an ADD or a table."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pydelegate.compiler.ir.layers import Affine, PostOps, Scale
from pydelegate.compiler.ir.values import FULL_RANGE, INT8_MAX, Floats, Quant
from pydelegate.compiler.quantize.scales import ERROR_BUDGET, MAX_MULTIPLIER, Sums, fit, fit_whole_steps, scale_pair
from pydelegate.compiler.quantize.tables import Curve, TableUse
from pydelegate.compiler.refusals import CompileError
from pydelegate.graph import Activation
from pydelegate.npu.elements import INT8

# Past this many output steps for one unit of the sum, whole-number biases cannot place a clamp exactly enough.
_COARSEST_RATIO = 0.25
# Two values less than 2 apart round to at most 2 apart.
_FUSED_BUDGET = 1.9
_LARGEST_SUM = 2**31 - 1
_ADD_UNITS = 256  # to a step of the convolution's result, so that the operand's rounding costs 1/512 of one
_OPERAND_OFFSETS = np.array(sorted(range(-64, 65), key=abs))  # enough that some pair cancels to 0.01
_LARGEST_BIAS = 0.05  # in output steps
_STEEPEST_OPERAND = 16  # past it, the operand's 16-bit multiplier is too coarse


@dataclass(frozen=True)
class Epilogue:
    weights: NDArray[np.int8]
    post: PostOps
    errors: Floats
    clamped: bool = True  # False: the activation is still to be applied
    added: tuple[int, Scale] | None = None  # the offset and scale of a second input
    table: TableUse | None = None  # what `post` was made from


@dataclass(frozen=True)
class Addition:
    post: PostOps  # without BS, and without the second input
    added: tuple[int, Scale]  # that input's offset and scale
    window: tuple[int, int]  # in steps, to which the first operand is clamped
    error: float  # in the sum's steps, before it is rounded


def rescaled(sums: Sums, output: Quant, bounds: tuple[int, int]) -> Epilogue:
    low, high = bounds[0] - output.zero, bounds[1] - output.zero
    needs_offset = bounds != FULL_RANGE and (low != 0 or bounds[1] != INT8_MAX)
    if bounds != FULL_RANGE and not (needs_offset and sums.ratios.max() > _COARSEST_RATIO):
        # The DPU clamps only from zero upward, so the lower bound moves into the bias, if that has room for it.
        with suppress(CompileError):
            found = fit(sums, (low, high), origin=low)
            limit = None if bounds[1] == INT8_MAX else min(round((high - low) / found.unit), _LARGEST_SUM)
            post = PostOps(
                INT8, found.affine, Affine(relu=True, limit=limit), scale=scale_pair(found.unit), offset=bounds[0]
            )
            return Epilogue(found.weights, post, found.errors)
    found = fit(sums, (low, high))
    post = PostOps(INT8, found.affine, scale=scale_pair(found.unit), offset=output.zero)
    return Epilogue(found.weights, post, found.errors, clamped=bounds == FULL_RANGE)


def then_table(sums: Sums, activation: Activation, curve: Curve) -> Epilogue | None:
    """Round the sums to whole steps, as TFLite rounds a convolution's result, and look those up in a table.

    Returns None where the per-channel scales lie too far apart to be rounded so within one step.
    """
    bounds = curve.source.bounds(activation)
    found = fit_whole_steps(sums, (bounds[0] - curve.source.zero, bounds[1] - curve.source.zero))
    if found.errors.max() > ERROR_BUDGET:
        return None
    use = TableUse(curve, found.affine, bounds)
    return Epilogue(found.weights, use.post, found.errors, table=use)


def table_then_add(epilogue: Epilogue, second: Quant, output: Quant, activation: Activation) -> Epilogue | None:
    """Extend an epilogue that ends in a table by a second input. Returns None where that would be too inexact."""
    use, bounds = epilogue.table, output.bounds(activation)
    assert use is not None
    gain, relu = use.curve.result.scale / output.scale, bounds != FULL_RANGE
    if (relu and bounds != (output.zero, INT8_MAX)) or gain * use.error_before_addition() > _FUSED_BUDGET:
        return None
    post = use.post_before_addition
    unit = math.ldexp(post.scale.multiplier, -post.scale.shift) * gain  # one count of an entry, in the sum's steps
    counts = second.scale / output.scale / unit
    if counts > MAX_MULTIPLIER or second.scale / output.scale > _STEEPEST_OPERAND:
        return None
    post = replace(post, relu=relu, scale=scale_pair(unit), offset=output.zero)
    return replace(epilogue, post=post, added=(-second.zero, scale_pair(counts)))


def then_add(
    sums: Sums, quants: tuple[Quant, Quant, Quant], activations: tuple[Activation, Activation], adds_first: bool = False
) -> Epilogue | None:
    """Return post-ops that add a second input, if exact enough. `quants` are the result's, its and the sum's."""
    addition = addition_after_rounding(quants, activations, adds_first)
    if addition is None or addition.error > _FUSED_BUDGET:
        return None
    found = fit_whole_steps(sums, addition.window)
    post = replace(addition.post, bs=found.affine)
    return (
        Epilogue(found.weights, post, found.errors, added=addition.added)
        if found.errors.max() <= ERROR_BUDGET
        else None
    )


def addition_after_rounding(
    quants: tuple[Quant, Quant, Quant], activations: tuple[Activation, Activation], adds_first: bool = False
) -> Addition | None:
    """Return the post-ops after a BS that gives whole steps of a result, if they can add a second input to it.

    TFLite rounds and clamps the result before it adds, so BS and BN do too. The DPU clamps only from
    zero, which leaves the result too large by its lower bound. The operand's offset and the output's take that away
    again; both are whole numbers, so they are searched for the pair that comes nearest.
    """
    middle, second, output = quants
    low, high = (bound - middle.zero for bound in middle.bounds(activations[0]))
    gain, operand_gain = middle.scale / output.scale, second.scale / output.scale
    bounds = output.bounds(activations[1])
    relu = bounds != FULL_RANGE
    if (relu and bounds != (output.zero, INT8_MAX)) or operand_gain > _STEEPEST_OPERAND:
        return None

    if relu:
        # The ReLU comes before the output's offset, so the operand's must do it alone.
        operand_offset, output_offset = round(low * gain / operand_gain), 0
    else:
        rests = low * gain - _OPERAND_OFFSETS * operand_gain
        best = np.round(np.abs(rests - np.rint(rests)), 2).argmin()
        operand_offset, output_offset = int(_OPERAND_OFFSETS[best]), round(rests[best])
    origin = (operand_offset * operand_gain + output_offset) / gain
    if adds_first:  # such a BN adds only whole steps, and the rest would bias every result
        if gain * abs(origin - round(origin)) > _LARGEST_BIAS:
            return None
        origin = round(origin)
    if origin >= high:
        return None
    post = PostOps(
        INT8,
        bn=Affine(round(-origin * _ADD_UNITS), _ADD_UNITS, relu=True, limit=round((high - origin) * _ADD_UNITS)),
        relu=relu,
        scale=scale_pair(gain / _ADD_UNITS),
        offset=output.zero + output_offset,
    )
    added = (operand_offset - second.zero, scale_pair(operand_gain / gain * _ADD_UNITS))
    # The result may be one step off, as it may be alone.
    return Addition(post, added, (low, high), gain * (1 + abs(origin - low)))
