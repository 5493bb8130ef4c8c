/* The DPU's stages one after another, as in reference/postprocess.py. The compiler vectorises these loops. */
#pragma once

#include "tile.h"

enum { TABLE_STEP_BITS = 5, TABLE_STEP = 1 << TABLE_STEP_BITS, TABLE_LIMIT = 512 * TABLE_STEP };

/* Ties go to even. Only values that saturate anyway are too large for this. */
INLINE double nearest(double value) { return value + 0x1.8p52 - 0x1.8p52; }
INLINE double at_least(double value, double low) { return value > low ? value : low; }
INLINE double at_most(double value, double high) { return value < high ? value : high; }
INLINE double saturate(double value) { return at_most(at_least(value, INT32_MIN), INT32_MAX); }

INLINE void run_stage(Stage stage, int channel, double *restrict x, int count) {
    const double *before = stage.before + channel, *multipliers = stage.multipliers + channel;
    const double *after = stage.after + channel;
    for (int first = 0; first < count; first += ATOM) {
        _Pragma("GCC unroll 1") for (int lane = 0; lane < ATOM; lane++) {
            double value = x[first + lane], product = (value + before[lane]) * multipliers[lane] + after[lane];
            value = stage.prelu && value >= 0 ? value : product;
            value = nearest(value * (value < 0 ? stage.negative_unit : stage.unit));
            x[first + lane] = at_most(at_least(value, stage.low), stage.high);
        }
    }
}

INLINE void run_table(const Stages *stages, double *restrict x, int count) {
    const int32_t *table = stages->table;
    double below = stages->slope_below, above = stages->slope_above;
    for (int index = 0; index < count; index++) {
        double inside = at_most(at_least(x[index], -TABLE_LIMIT), TABLE_LIMIT), beyond = x[index] - inside;
        int distance = (int)inside + TABLE_LIMIT, fraction = distance & (TABLE_STEP - 1);
        int entry = distance / TABLE_STEP + (distance >= TABLE_LIMIT);
        int left = table[entry], right = table[entry + (fraction > 0)];
        int between = (right - left) * fraction >> TABLE_STEP_BITS; /* rounds down */
        x[index] = saturate(left + between + nearest(beyond * (beyond < 0 ? below : above)));
    }
}

INLINE void run_elementwise(const Stages *stages, Combine combine, const int8_t *operands, double *restrict x,
                            int count) {
    double offset = stages->operand_offset, scale = stages->operand_scale;
    for (int index = 0; index < count; index++) {
        double value = x[index], operand = saturate(nearest((operands[index] + offset) * scale));
        value = combine == MAX        ? at_least(value, operand)
                : combine == MIN      ? at_most(value, operand)
                : combine == ADD      ? value + operand
                : combine == SUBTRACT ? value - operand
                                      : value * operand;
        x[index] = saturate(value);
    }
}

OUTLINE void run_stages(const Operation *op, int surface, const Ints *vectors, const Quad *operands,
                        int32_t *restrict results) {
    enum { COUNT = QUAD * ATOM };
    const Stages *stages = &op->stages;
    const int32_t *sums = (const int32_t *)vectors;
    double x[COUNT];
    for (int index = 0; index < COUNT; index++)
        x[index] = nearest(sums[index] * stages->truncation_unit);
    for (int index = 0; index < stages->stage_count; index++)
        run_stage(stages->stages[index], surface * ATOM, x, COUNT);
    if (stages->table)
        run_table(stages, x, COUNT);
    if (op->combine != NO_OPERAND)
        run_elementwise(stages, op->combine, operands->bytes, x, COUNT);
    double low = stages->low, scale = stages->out_scale, offset = stages->out_offset;
    for (int index = 0; index < COUNT; index++)
        results[index] = (int32_t)saturate(nearest(at_least(x[index], low) * scale) + offset);
}
