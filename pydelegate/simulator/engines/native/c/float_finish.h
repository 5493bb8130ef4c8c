/* Post-processing in float32, bit for bit as in reference/postprocess.py, and the DPU that runs alone.
 *
 * Each pass goes over a run of pixels of one group, which stays in the first cache. */
#pragma once

#include "float_values.h"
#include "stages.h"

/* Long enough to hide the setting up of a pass. Three runs of AVX-512's vectors take 12 KiB. */
enum { RUN_PIXELS = 64, FLOAT16_FRACTION_BITS = 10, FLOAT16_SIGN = 0x8000 };

#define EACH_PIXEL _Pragma("GCC unroll 4") for (int at = 0; at < count; at++)

/* Rounds down between two entries. Each word of `pairs` holds an entry and the next. */
INLINE Ints interpolate(const int32_t *pairs, Floats x) {
    Floats inside = clamp_floats(x, splat_float(-TABLE_LIMIT), splat_float(TABLE_LIMIT));
    Ints distance = to_nearest_ints(inside) + TABLE_LIMIT;
    Ints pair = gather(pairs, (distance >> TABLE_STEP_BITS) * (int)sizeof *pairs);
    Ints left = (Ints)((Unsigned)pair << 16) >> 16;
    return left + (((pair >> 16) - left) * (distance & (TABLE_STEP - 1)) >> TABLE_STEP_BITS);
}

INLINE void look_up_run(const FloatTable *table, Floats *x, int count) {
    const int32_t *pairs = table->pairs;
    Floats low = splat_float((float)table->low), offset = splat_float((float)table->offset);
    EACH_PIXEL
        x[at] = raise_to(low, to_floats(interpolate(pairs, zero_for_nan(x[at])))) + offset;
}

/* Along the slopes a value outgrows float32. */
OUTLINE void extrapolate_run(const FloatTable *table, Floats *x, int count) {
    double below = table->slope_below, above = table->slope_above, low = table->low, offset = table->offset;
    int32_t entries[RUN_PIXELS * LANES] __attribute__((aligned(VECTOR_BYTES)));
    for (int at = 0; at < count; at++) {
        x[at] = zero_for_nan(x[at]);
        ((Ints *)entries)[at] = interpolate(table->pairs, x[at]);
    }
    float *values = (float *)x;
    for (int index = 0; index < count * LANES; index++) {
        double whole = saturate(nearest(values[index]));
        double beyond = whole - at_most(at_least(whole, -TABLE_LIMIT), TABLE_LIMIT);
        double y = saturate(entries[index] + nearest(beyond * (beyond < 0 ? below : above)));
        values[index] = (float)saturate(at_least(y, low) + offset);
    }
}

INLINE void combine_with(Combine combine, const Lanes *lanes, const int64_t *offsets, Element element, Floats *x,
                         int count) {
#define OPERAND load_floats(lanes, offsets[at], element)
    switch (combine) {
    case ADD: EACH_PIXEL x[at] += OPERAND; break;
    case SUBTRACT: EACH_PIXEL x[at] -= OPERAND; break;
    case MULTIPLY: EACH_PIXEL x[at] *= OPERAND; break;
    case DIVIDE: EACH_PIXEL x[at] /= OPERAND; break;
    case MAX: EACH_PIXEL x[at] = largest(x[at], OPERAND); break;
    default: EACH_PIXEL x[at] = smallest(x[at], OPERAND); break;
    }
#undef OPERAND
}

OUTLINE void combine_run(const Operation *op, const Tile *tile, int group, int pixel, Floats *x, int count) {
    Lanes lanes = lanes_at(&op->operand, group, tile->y, tile->x);
    const int64_t *offsets = tile->scratch->operand.offsets + pixel;
    if (op->operand.element == FLOAT16)
        combine_with(op->combine, &lanes, offsets, FLOAT16, x, count);
    else
        combine_with(op->combine, &lanes, offsets, BFLOAT16, x, count);
}

/* What most layers end in: a bias, a clamp and a store. */
typedef struct {
    Floats addend, low, high;
    Lanes lanes;
} Ending;

INLINE Ending ending_of(const Operation *op, const Tile *tile, int group) {
    const Pass *last = &op->floats.last;
    return (Ending){load_operand(&last->addend, group), splat_float(last->low), splat_float(last->high),
                    lanes_at(&op->output, group, tile->y, tile->x)};
}

INLINE Floats end_value(const Ending *ending, Floats x) {
    return lower_to(ending->high, raise_to(ending->low, x + ending->addend));
}

/* Whether the ending is all there is, so that a kernel can store straight from its registers. */
INLINE bool ends_plainly(const Operation *op) { return !op->floats.pass_count && op->output.element == FLOAT16; }

INLINE void store_run(const Operation *op, const Tile *tile, int group, int pixel, const Floats *x, int count) {
    Ending ending = ending_of(op, tile, group);
    const int64_t *offsets = tile->scratch->output.offsets + pixel;
    uint16_t lowering = (uint16_t)(op->floats.minus_exp << FLOAT16_FRACTION_BITS);
    if (lowering) {
        EACH_PIXEL {
            Halves bits = narrow_float16(x[at]);
            store_halves((bits & FLOAT16_SIGN) | ((bits - lowering) & (FLOAT16_SIGN - 1)), &ending.lanes, offsets[at]);
        }
        return;
    }
#define STORE(element) EACH_PIXEL store_floats(end_value(&ending, x[at]), &ending.lanes, offsets[at], element)
    switch (op->output.element) {
    case FLOAT16: STORE(FLOAT16); break;
    case BFLOAT16: STORE(BFLOAT16); break;
    case FLOAT32: STORE(FLOAT32); break;
    default: STORE(INT8); break;
    }
#undef STORE
}

OUTLINE void finish_run(const Operation *op, const Tile *tile, int group, int pixel, Floats *x, int count) {
    for (int index = 0; index < op->floats.pass_count; index++) {
        const Pass *pass = &op->floats.passes[index];
        Floats multiplier = load_operand(&pass->multiplier, group), addend = load_operand(&pass->addend, group);
        Floats low = splat_float(pass->low), high = splat_float(pass->high);
        switch (pass->kind) {
        case SCALE: EACH_PIXEL x[at] = x[at] * multiplier + addend; break;
        case PRELU: EACH_PIXEL x[at] = choose(x[at] < 0, x[at] * multiplier, x[at]); break;
        case CLAMP: EACH_PIXEL x[at] = lower_to(high, raise_to(low, x[at])); break;
        case INTERPOLATE: look_up_run(&op->floats.table, x, count); break;
        case EXTRAPOLATE: extrapolate_run(&op->floats.table, x, count); break;
        case COMBINE: combine_run(op, tile, group, pixel, x, count); break;
        }
    }
    store_run(op, tile, group, pixel, x, count);
}

OUTLINE void run_float_fetch(const Operation *op, const Tile *tile) {
    Floats x[RUN_PIXELS];
    const int8_t *table = op->table;
    for (int group = tile->first_surface; group < tile->end_surface; group++) {
        Lanes lanes = lanes_at(&op->input, group, tile->y, tile->x);
        for (int pixel = 0; pixel < tile->pixels; pixel += RUN_PIXELS) {
            const int64_t *offsets = tile->scratch->input.offsets + pixel;
            int count = smaller(tile->pixels - pixel, RUN_PIXELS);
            switch (op->input.element) {
            case FLOAT16: EACH_PIXEL x[at] = load_floats(&lanes, offsets[at], FLOAT16); break;
            case BFLOAT16: EACH_PIXEL x[at] = load_floats(&lanes, offsets[at], BFLOAT16); break;
            case FLOAT32: EACH_PIXEL x[at] = load_floats(&lanes, offsets[at], FLOAT32); break;
            default:
                EACH_PIXEL {
                    Ints bytes = widen(lanes.pieces[0] + offsets[at]);
                    x[at] = table ? (Floats)gather(table, (bytes & 0xFF) * (int)sizeof(float)) : to_floats(bytes);
                }
            }
            finish_run(op, tile, group, pixel, x, count);
        }
    }
}
