/* The tasks that write another shape than they read. An item is a stretch of the stream of atoms that is written. */
#pragma once

#include "float_values.h"

#if defined(__clang__)
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (Atom){__VA_ARGS__})
#endif

/* Walks a cube by surface, then by row, then by column. */
typedef struct {
    Cube cube;
    int surface, row, column;
    int64_t offset;
} Cursor;

INLINE Cursor cursor_at(const Cube *cube, int atom) {
    int line = atom / cube->width, column = atom % cube->width, surface = line / cube->height, row = line % cube->height;
    int64_t offset = cube->surfaces[surface] + row * cube->line_stride + column * cube->pixel_stride;
    return (Cursor){*cube, surface, row, column, offset};
}

INLINE Atom *next_atom(Cursor *cursor) {
    const Cube *cube = &cursor->cube;
    if (cursor->column == cube->width) {
        cursor->column = 0;
        if (++cursor->row == cube->height) {
            cursor->row = 0;
            cursor->surface++;
        }
        cursor->offset = cube->surfaces[cursor->surface] + cursor->row * cube->line_stride;
    }
    Atom *atom = (Atom *)(cube->base + cursor->offset);
    cursor->column++;
    cursor->offset += cube->pixel_stride;
    return atom;
}

/* Alternates the values of a's and b's first halves, and then of their second. */
INLINE void zip(Atom a, Atom b, int value_bytes, Atom both[2]) {
    if (value_bytes == 1) {
        both[0] = SHUFFLE(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
        both[1] = SHUFFLE(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
    } else {
        both[0] = SHUFFLE(a, b, 0, 1, 16, 17, 2, 3, 18, 19, 4, 5, 20, 21, 6, 7, 22, 23);
        both[1] = SHUFFLE(a, b, 8, 9, 24, 25, 10, 11, 26, 27, 12, 13, 28, 29, 14, 15, 30, 31);
    }
}

/* Zipping the two halves of a square transposes it, if done once for each bit of its side. */
INLINE void transpose_squares(Cursor *from, Cursor *to, int atoms, int value_bytes) {
    int side = ATOM / value_bytes, half = side / 2, rounds = __builtin_ctz((unsigned)side);
    for (; atoms; atoms -= side) {
        Atom square[ATOM], zipped[ATOM];
        UNROLLED (int index = 0; index < side; index++)
            square[index] = *next_atom(from);
        UNROLLED (int round = 0; round < rounds; round++) {
            UNROLLED (int index = 0; index < half; index++)
                zip(square[index], square[index + half], value_bytes, zipped + 2 * index);
            UNROLLED (int index = 0; index < side; index++)
                square[index] = zipped[index];
        }
        UNROLLED (int index = 0; index < side; index++)
            *next_atom(to) = square[index];
    }
}

INLINE void extract_lanes(const Operation *op, Cursor *to, int first, int atoms, int value_bytes) {
    int lanes = ATOM / value_bytes, left = op->input.count * op->input.height * op->input.width - first * lanes;
    Cursor from = cursor_at(&op->input, first * lanes);
    for (; atoms--; left -= lanes) {
        int8_t *picked = (int8_t *)next_atom(to);
        memset(picked, SPARE_BYTE, ATOM);
        for (int lane = 0; lane < smaller(lanes, left); lane++)
            memcpy(picked + lane * value_bytes, next_atom(&from), (size_t)value_bytes);
    }
}

/* The input is one row. */
INLINE void channel_maxima(const Operation *op, Cursor *to, int first, int atoms) {
    for (int pixel = first * HALF_LANES; atoms--;) {
        int8_t *maxima = (int8_t *)next_atom(to);
        memset(maxima, SPARE_BYTE, ATOM);
        for (int place = 0; place < HALF_LANES && pixel < op->input.width; place++, pixel++) {
            Floats best = splat_float(-__builtin_inff());
            for (int group = 0; group * LANES < op->input.count * HALF_LANES; group++) {
                Lanes lanes = lanes_at(&op->input, group, 0, pixel);
                best = largest(best, load_floats(&lanes, 0, FLOAT16));
            }
            Floats overall = best;
            for (int lane = 0; lane < LANES; lane++)
                overall = largest(overall, splat_float(best[lane]));
            uint16_t bits = narrow_float16(overall)[0];
            memcpy(maxima + place * sizeof bits, &bits, sizeof bits);
        }
    }
}

OUTLINE void run_move(const Operation *op, int item) {
    int first = item * op->item_atoms, atoms = smaller(op->item_atoms, written_atoms(op) - first);
    Cursor to = cursor_at(&op->output, first), from = cursor_at(&op->input, op->kind == CHANNEL_MAXIMA ? 0 : first);
    switch (op->kind) {
    case TRANSPOSE_BYTES: transpose_squares(&from, &to, atoms, 1); break;
    case TRANSPOSE_16_BITS: transpose_squares(&from, &to, atoms, 2); break;
    case EXTRACT_BYTES: extract_lanes(op, &to, first, atoms, 1); break;
    case EXTRACT_16_BITS: extract_lanes(op, &to, first, atoms, 2); break;
    case CHANNEL_MAXIMA: channel_maxima(op, &to, first, atoms); break;
    default:
        while (atoms--)
            *next_atom(&to) = *next_atom(&from);
    }
}
