/* One item's pixels: where they lie, and the input window that they read. */
#pragma once

#include "vectors.h"

/* Kernels count a tile's pixels row by row, so a block of them may span rows. */
typedef struct {
    int index, y, x, rows, columns;
    int pixels; /* rounded up to whole quads */
    int first_surface, end_surface;
    Scratch *scratch;
} Tile;

OUTLINE void find_places(Places *places, const Tile *tile, int64_t line_stride, int64_t pixel_stride) {
    int64_t *offsets = places->offsets;
    int rows = tile->rows, columns = tile->columns, pixels = tile->pixels;
    if (line_stride == columns * pixel_stride) {
        columns *= rows;
        rows = 1;
    }
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < columns; column++)
            offsets[row * columns + column] = row * line_stride + column * pixel_stride;
    }
    for (int pixel = rows * columns; pixel < pixels; pixel++)
        offsets[pixel] = offsets[pixel - 1];
    for (int quad = 0; quad < pixels / QUAD; quad++, offsets += QUAD) {
        places->adjacent[quad] = (offsets[1] - offsets[0] == ATOM) & (offsets[2] - offsets[1] == ATOM) &
                                 (offsets[3] - offsets[2] == ATOM);
    }
}

INLINE int8_t *first_pixel(const Cube *cube, const Tile *tile, int surface) {
    return cube->base + cube->surfaces[surface] + tile->y * cube->line_stride + tile->x * cube->pixel_stride;
}

INLINE void window_origins(const Tile *tile, int pixel, int pixels, const int8_t *origins[]) {
    UNROLLED (int index = 0; index < pixels; index++)
        origins[index] = tile->scratch->bytes + tile->scratch->input.offsets[pixel + index];
}

INLINE void load_quad(Quad *quad, const int8_t *first, const Places *places, int pixel) {
    const int64_t *offsets = places->offsets + pixel;
    if (places->adjacent[(unsigned)pixel / QUAD]) {
        UNROLLED (int part = 0; part < PARTS; part++)
            quad->parts[part] = ((const Bytes *)(first + offsets[0]))[part];
    } else {
        UNROLLED (int index = 0; index < QUAD; index++)
            quad->atoms[index] = *(const Atom *)(first + offsets[index]);
    }
}

INLINE void store_quad(const Quad *quad, int8_t *first, const Places *places, int pixel) {
    const int64_t *offsets = places->offsets + pixel;
    if (__builtin_expect(places->adjacent[(unsigned)pixel / QUAD], true)) {
        Bytes *to = (Bytes *)(first + offsets[0]);
        UNROLLED (int part = 0; part < PARTS; part++)
            to[part] = quad->parts[part];
    } else {
        /* Backwards, so that the tile's last pixel overwrites whatever was computed past it. */
        UNROLLED (int index = QUAD - 1; index >= 0; index--)
            *(Atom *)(first + offsets[index]) = quad->atoms[index];
    }
}

/* A tile's window along one axis. */
typedef struct {
    int size;
    int first, count; /* the input pixels that it holds */
    int start;        /* where it holds the first of them */
} Extent;

INLINE Extent extent(const Window *window, int axis, int first_output, int outputs, int inputs) {
    int origin = first_output * window->stride[axis] - window->padding[axis], step = window->upsampling[axis];
    int size = (outputs - 1) * window->stride[axis] + window->receptive_field[axis];
    int first = ceil_div(larger(origin, 0), step), end = smaller(ceil_div(larger(origin + size, 0), step), inputs);
    return (Extent){size, first, larger(end - first, 0), first * step - origin};
}

typedef struct {
    Extent rows, columns;
    bool padded;
} Extents;

INLINE Extents extents(const Operation *op, const Tile *tile) {
    Extent rows = extent(&op->window, 0, tile->y, tile->rows, op->input.height);
    Extent columns = extent(&op->window, 1, tile->x, tile->columns, op->input.width);
    return (Extents){rows, columns, rows.count < rows.size || columns.count < columns.size};
}

INLINE const int8_t *pad_atom(const Window *window, int surface) { return window->pads[surface % 4 / 2]; }

/* `width` is the bytes of a value in the window. Both surface strides are multiples of a cache line. */
INLINE void pad_window(const Window *window, const Extents *extents, int surface, int8_t *to, int width) {
    const int8_t *pad = pad_atom(window, surface);
    Bytes pattern;
    for (int index = 0; index < VECTOR_BYTES; index++)
        pattern[index] = pad[index % ATOM];
    if (width == 2)
        pattern = (Bytes)splat((int32_t)((uint16_t)pad[0] * 0x10001u));
    for (int64_t offset = 0; offset < extents->rows.size * window->line_stride; offset += VECTOR_BYTES)
        *(Bytes *)(to + offset) = pattern;
}

/* Reads and writes nothing past `count`: the last vector overlaps the one before it. */
INLINE void copy_run(int8_t *restrict to, const int8_t *restrict from, int count, int8_t flip, int width) {
    if (width == 2) {
        for (int index = 0; index < count; index++)
            ((int16_t *)to)[index] = from[index];
    } else if (count >= VECTOR_BYTES) {
        for (int index = 0; index < count - VECTOR_BYTES; index += VECTOR_BYTES)
            *(Bytes *)(to + index) = *(const Bytes *)(from + index) ^ flip;
        *(Bytes *)(to + count - VECTOR_BYTES) = *(const Bytes *)(from + count - VECTOR_BYTES) ^ flip;
    } else if (count % ATOM == 0) {
        for (int index = 0; index < count; index += ATOM)
            *(Atom *)(to + index) = *(const Atom *)(from + index) ^ flip;
    } else {
        for (int index = 0; index < count; index++)
            to[index] = from[index] ^ flip;
    }
}

/* For the rare row whose pixels are converted, or are not side by side both before and after. */
OUTLINE void copy_pixels(const Operation *op, int8_t *to, const int8_t *from, int pixels, int width) {
    const Window *window = &op->window;
    for (; pixels--; from += op->input.pixel_stride, to += window->pixel_bytes * window->upsampling[1] * width) {
        int8_t converted[VECTOR_BYTES];
        for (int channel = 0; window->converter && channel < window->pixel_bytes; channel++)
            converted[channel] = window->converter[channel * 256 + (uint8_t)from[channel]];
        copy_run(to, window->converter ? converted : from, window->pixel_bytes, window->flip, width);
    }
}

INLINE void copy_window(const Operation *op, const Extents *extents, int surface, int8_t *to, int width) {
    const Window *window = &op->window;
    int rows = extents->rows.count, columns = extents->columns.count, pixel = window->pixel_bytes;
    if (!rows || !columns)
        return;
    int64_t from_line = op->input.line_stride, to_line = window->line_stride * window->upsampling[0];
    const int8_t *from = op->input.base + op->input.surfaces[surface] + extents->rows.first * from_line +
                         extents->columns.first * op->input.pixel_stride;
    to += extents->rows.start * window->line_stride + extents->columns.start * pixel * width;
    int8_t flip = window->flip;
    int run = columns * pixel;
    if (window->converter || window->upsampling[1] > 1 || op->input.pixel_stride != pixel) {
        for (int row = 0; row < rows; row++)
            copy_pixels(op, to + row * to_line, from + row * from_line, columns, width);
    } else if (from_line == run && to_line == run * width) {
        copy_run(to, from, rows * run, flip, width);
    } else {
        for (int row = 0; row < rows; row++)
            copy_run(to + row * to_line, from + row * from_line, run, flip, width);
    }
}

/* For kernels that take one surface at a time. The padding stays from one surface to the next. */
OUTLINE void load_surface(const Operation *op, const Tile *tile, const Extents *extents, int surface) {
    const Window *window = &op->window;
    if (extents->padded && (surface == tile->first_surface || memcmp(window->pads[0], window->pads[1], ATOM)))
        pad_window(window, extents, surface, tile->scratch->bytes, 1);
    copy_window(op, extents, surface, tile->scratch->bytes, 1);
}
