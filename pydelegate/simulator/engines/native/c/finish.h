/* Turns sums into output bytes.
 *
 * A fused multiply-add rounds once, to even. With ROUNDER as its addend the result has no fraction bits, so one
 * instruction is the DPU's whole multiply, shift and round. scaling.py proves that nothing else rounds. */
#pragma once

#include "float_values.h"
#include "stages.h"

/* A surface's constants, copied out so that stores of bytes do not force them to be read again. */
typedef struct {
    Floats scales[PARTS], biases[PARTS], rounder, out_scale;
    Ints out_bias;
    Bytes low, high;
} Constants;

INLINE Constants constants(const Scaling *scaling, int surface) {
    Constants result = {
        .rounder = splat_float(scaling->rounder),
        .out_scale = splat_float(scaling->out_scale),
        .out_bias = splat(ROUNDER_BITS - scaling->out_offset),
        .low = splat_byte(scaling->out_low),
        .high = splat_byte(scaling->out_high),
    };
    UNROLLED (int part = 0; part < PARTS; part++) {
        result.scales[part] = ((const Floats *)(scaling->scales + surface * ATOM))[part];
        result.biases[part] = ((const Floats *)(scaling->biases + surface * ATOM))[part];
    }
    return result;
}

INLINE Floats scale_channels(const Constants *c, Ints sums, int part) {
    return fused(to_floats(sums), c->scales[part], c->rounder) - c->biases[part];
}

INLINE Ints scale_output(const Constants *c, Floats values) {
    return (Ints)fused(values, c->out_scale, splat_float(ROUNDER)) - c->out_bias;
}

INLINE void narrow_quad(const Constants *c, const Ints values[QUAD * PARTS], Quad *quad) {
    UNROLLED (int part = 0; part < PARTS; part++)
        quad->parts[part] = narrow(values + 4 * part, c->low, c->high);
}

INLINE void scale_and_store(const Operation *op, const Tile *tile, int surface, int pixel, int pixels,
                            const Ints *sums, bool twice) {
    Constants c = constants(&op->scaling, surface);
    int8_t *first = first_pixel(&op->output, tile, surface);
    const Places *places = &tile->scratch->output;
    UNROLLED (int done = 0; done < pixels; done += QUAD) {
        Ints values[QUAD * PARTS];
        UNROLLED (int index = 0; index < QUAD * PARTS; index++) {
            Ints sum = sums[done * PARTS + index];
            values[index] = scale_output(&c, twice ? scale_channels(&c, sum, index % PARTS) : to_floats(sum));
        }
        Quad quad;
        narrow_quad(&c, values, &quad);
        store_quad(&quad, first, places, pixel + done);
    }
}

INLINE Floats combine_floats(Combine combine, Floats value, Floats operand) {
    Floats far = splat_float(0x1p100f);
    switch (combine) {
    case ADD: return value + operand;
    case SUBTRACT: return value - operand;
    case MULTIPLY: return value * operand;
    case MAX: return clamp_floats(value, operand, far);
    default: return clamp_floats(value, -far, operand);
    }
}

INLINE void combine_and_store(const Operation *op, const Tile *tile, int surface, int pixel, int pixels,
                              const Ints *sums, Combine combine) {
    const Scaling *scaling = &op->scaling;
    Constants c = constants(scaling, surface);
    Floats low = splat_float(scaling->low), high = splat_float(scaling->high);
    Floats scale = splat_float(scaling->operand_scale), rounder = splat_float(scaling->operand_rounder);
    Floats multiplier = splat_float(scaling->bn_multiplier), addend = splat_float(scaling->bn_addend);
    Ints offset = splat(scaling->operand_offset);
    const int8_t *operands = first_pixel(&op->operand, tile, surface);
    int8_t *first = first_pixel(&op->output, tile, surface);
    const Scratch *scratch = tile->scratch;
    for (int end = pixel + pixels; pixel < end; pixel += QUAD, sums += QUAD * PARTS) {
        Ints values[QUAD * PARTS];
        UNROLLED (int index = 0; index < QUAD * PARTS; index++) {
            int part = index % PARTS;
            Ints bytes = widen(operands + scratch->operand.offsets[pixel + index / PARTS] + part * LANES);
            Floats operand = fused(to_floats(bytes + offset), scale, rounder) - rounder;
            Floats value = clamp_floats(fused(scale_channels(&c, sums[index], part), multiplier, addend), low, high);
            if (op->table) /* the value so far is the offset of a 32-bit entry */
                value = to_floats(gather(op->table, (Ints)(value + splat_float(ROUNDER)) - splat(ROUNDER_BITS)));
            values[index] = scale_output(&c, combine_floats(combine, value, operand));
        }
        Quad quad;
        narrow_quad(&c, values, &quad);
        store_quad(&quad, first, &scratch->output, pixel);
    }
}

INLINE void look_up_and_store(const Operation *op, const Tile *tile, int surface, int pixel, int pixels,
                              const Ints *sums) {
    const Scaling *scaling = &op->scaling;
    Constants c = constants(scaling, surface);
    Floats low = splat_float(scaling->low), high = splat_float(scaling->high);
    Floats multiplier = splat_float(scaling->bn_multiplier), rounder = splat_float(ROUNDER + scaling->bn_addend);
    Floats first_index = splat_float(ROUNDER + (float)scaling->first_index);
    Floats last_index = splat_float(ROUNDER + (float)scaling->last_index);
    const int8_t *table = op->table;
    int8_t *first = first_pixel(&op->output, tile, surface);
    const Places *places = &tile->scratch->output;
    for (int end = pixel + pixels; pixel < end; pixel += QUAD, sums += QUAD * PARTS) {
        Ints words[QUAD * PARTS];
        UNROLLED (int index = 0; index < QUAD * PARTS; index++) {
            Floats value = clamp_floats(scale_channels(&c, sums[index], index % PARTS), low, high);
            value = clamp_floats(fused(value, multiplier, rounder), first_index, last_index);
            words[index] = gather(table, (Ints)value - (Ints)first_index) >> 24;
        }
        Quad quad;
        UNROLLED (int part = 0; part < PARTS; part++)
            quad.parts[part] = narrow(words + 4 * part, splat_byte(INT8_MIN), splat_byte(INT8_MAX));
        store_quad(&quad, first, places, pixel);
    }
}

#ifdef HAS_INTERVALS
INLINE void interpolate_and_store(const Operation *op, const Tile *tile, int surface, int pixel, int pixels,
                                  const Ints *sums) {
    const Scaling *scaling = &op->scaling;
    Constants c = constants(scaling, surface);
    Floats multiplier = splat_float(scaling->bn_multiplier), rounder = splat_float(ROUNDER + scaling->bn_addend);
    Floats first_index = splat_float(ROUNDER + (float)scaling->first_index);
    Ints values[BLOCK_PIXELS];
    UNROLLED (int at = 0; at < pixels; at++) {
        Floats index = raise_to(first_index, fused(scale_channels(&c, sums[at], 0), multiplier, rounder));
        values[at] = (Ints)index - (Ints)first_index;
    }
    interpolate_intervals((const int16_t *)op->table, scaling->last_index - scaling->first_index, values, pixels);
    int8_t *first = first_pixel(&op->output, tile, surface);
    UNROLLED (int at = 0; at < pixels; at++)
        values[at] = scale_output(&c, to_floats(values[at]));
    UNROLLED (int done = 0; done < pixels; done += QUAD) {
        Quad quad;
        narrow_quad(&c, values + done, &quad);
        store_quad(&quad, first, &tile->scratch->output, pixel + done);
    }
}
#endif

/* Results of 16 or 32 bits, which need not fill all the surfaces of their 16 channels. */
OUTLINE void store_wide_quad(const Operation *op, const Tile *tile, int surface, int pixel, const Ints *results) {
    Element element = op->output.element;
    for (int part = 0; part < PARTS; part++) {
        int group = surface * PARTS + part;
        if (group * LANES * element_bytes(element) >= op->output.count * ATOM)
            return;
        Lanes lanes = lanes_at(&op->output, group, tile->y, tile->x);
        for (int at = QUAD - 1; at >= 0; at--) { /* backwards, as in store_quad */
            Ints whole = results[at * PARTS + part];
            int64_t offset = tile->scratch->output.offsets[pixel + at];
            if (element == FLOAT16)
                store_floats(to_floats(whole), &lanes, offset, FLOAT16);
            else
                store_floats(element == INT32 ? (Floats)whole : to_floats(whole), &lanes, offset, FLOAT32);
        }
    }
}

INLINE void run_stages_and_store(const Operation *op, const Tile *tile, int surface, int pixel, int pixels,
                                 const Ints *sums) {
    for (int end = pixel + pixels; pixel < end; pixel += QUAD, sums += QUAD * PARTS) {
        Quad operands = {0}, quad;
        if (op->operand.base)
            load_quad(&operands, first_pixel(&op->operand, tile, surface), &tile->scratch->operand, pixel);
        Ints results[QUAD * PARTS];
        run_stages(op, surface, sums, &operands, (int32_t *)results);
        if (op->output.element != INT8) {
            store_wide_quad(op, tile, surface, pixel, results);
            continue;
        }
        UNROLLED (int part = 0; part < PARTS; part++)
            quad.parts[part] = narrow(results + 4 * part, splat_byte(INT8_MIN), splat_byte(INT8_MAX));
        store_quad(&quad, first_pixel(&op->output, tile, surface), &tile->scratch->output, pixel);
    }
}

OUTLINE void finish_from_memory(const Operation *op, const Tile *tile, int surface, int pixel, int pixels,
                                const Ints *sums) {
    if (op->finish == RUN_STAGES)
        run_stages_and_store(op, tile, surface, pixel, pixels, sums);
    else if (op->finish == SCALE_AND_LOOK_UP)
        look_up_and_store(op, tile, surface, pixel, pixels, sums);
#ifdef HAS_INTERVALS
    else if (op->finish == SCALE_AND_INTERPOLATE && pixels == QUAD)
        interpolate_and_store(op, tile, surface, pixel, QUAD, sums);
    else if (op->finish == SCALE_AND_INTERPOLATE)
        interpolate_and_store(op, tile, surface, pixel, BLOCK_PIXELS, sums);
#endif
    else if (op->combine == ADD)
        combine_and_store(op, tile, surface, pixel, pixels, sums, ADD);
    else
        combine_and_store(op, tile, surface, pixel, pixels, sums, op->combine);
}

typedef Ints Sums[BLOCK_PIXELS * PARTS];

/* `pixels` and `surfaces` are constants, so that the two common endings work on registers. */
INLINE void finish(const Operation *op, const Tile *tile, int surface, int surfaces, int pixel, int pixels,
                   Sums sums[]) {
    if (op->finish == SCALE_TWICE) {
        UNROLLED (int index = 0; index < surfaces; index++)
            scale_and_store(op, tile, surface + index, pixel, pixels, sums[index], true);
    } else if (op->finish == SCALE_ONCE) {
        UNROLLED (int index = 0; index < surfaces; index++)
            scale_and_store(op, tile, surface + index, pixel, pixels, sums[index], false);
    } else {
        Sums stored[BLOCK_SURFACES];
        UNROLLED (int index = 0; index < surfaces; index++) {
            UNROLLED (int vector = 0; vector < pixels * PARTS; vector++)
                stored[index][vector] = sums[index][vector];
        }
        for (int index = 0; index < surfaces; index++)
            finish_from_memory(op, tile, surface + index, pixel, pixels, stored[index]);
    }
}

INLINE void start_sums(const Operation *op, int surface, int pixels, Sums sums) {
    UNROLLED (int vector = 0; vector < pixels * PARTS; vector++)
        sums[vector] = ((const Ints *)(op->starts + surface * ATOM))[vector % PARTS];
}
