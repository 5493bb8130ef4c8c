/* Runs one item of any operation. The kernels that multiply nothing are here too. */
#pragma once

#include "dense.h"
#include "depthwise.h"
#include "float_depthwise.h"
#include "moves.h"
#include "repack.h"

INLINE Atom extreme(Atom a, Atom b, bool largest) {
    Atom result;
    for (int lane = 0; lane < ATOM; lane++)
        result[lane] = (a[lane] > b[lane]) == largest ? a[lane] : b[lane];
    return result;
}

INLINE void run_pool(const Operation *op, const Tile *tile, bool largest) {
    Extents window = extents(op, tile);
    const Scratch *scratch = tile->scratch;
    int rows = op->window.receptive_field[0], columns = op->window.receptive_field[1];
    int64_t line_stride = op->window.line_stride;
    for (int surface = tile->first_surface; surface < tile->end_surface; surface++) {
        load_surface(op, tile, &window, surface);
        int8_t *first = first_pixel(&op->output, tile, surface);
        for (int pixel = 0; pixel < tile->pixels; pixel += QUAD) {
            const int8_t *origins[QUAD];
            window_origins(tile, pixel, QUAD, origins);
            Atom best[QUAD];
            UNROLLED (int at = 0; at < QUAD; at++)
                best[at] = *(const Atom *)origins[at];
            for (int row = 0; row < rows; row++) {
                for (int column = 0; column < columns; column++) {
                    int64_t offset = row * line_stride + column * ATOM;
                    UNROLLED (int at = 0; at < QUAD; at++)
                        best[at] = extreme(best[at], *(const Atom *)(origins[at] + offset), largest);
                }
            }
            UNROLLED (int at = 0; at < QUAD; at++)
                *(Atom *)(first + scratch->output.offsets[pixel + at]) = best[at];
        }
    }
}

INLINE void fetch_block(const Operation *op, const Tile *tile, int surface, int pixel, int pixels) {
    const int8_t *first = first_pixel(&op->input, tile, surface);
    Sums sums[1];
    start_sums(op, surface, pixels, sums[0]);
    UNROLLED (int vector = 0; vector < pixels * PARTS; vector++)
        sums[0][vector] += widen(first + tile->scratch->input.offsets[pixel + vector / PARTS] + vector % PARTS * LANES);
    finish(op, tile, surface, 1, pixel, pixels, sums);
}

OUTLINE void run_fetch(const Operation *op, const Tile *tile) {
    for (int surface = tile->first_surface; surface < tile->end_surface; surface++) {
        int pixel = 0;
        for (; pixel + BLOCK_PIXELS <= tile->pixels; pixel += BLOCK_PIXELS)
            fetch_block(op, tile, surface, pixel, BLOCK_PIXELS);
        if (BLOCK_PIXELS > QUAD && pixel < tile->pixels)
            fetch_block(op, tile, surface, pixel, QUAD);
    }
}

INLINE void run_bytewise(const Operation *op, const Tile *tile, Kind kind) {
    const Scratch *scratch = tile->scratch;
    const int8_t *table = op->table;
    for (int surface = tile->first_surface; surface < tile->end_surface; surface++) {
        const int8_t *from = kind == FILL ? NULL : first_pixel(&op->input, tile, surface);
        int8_t *to = first_pixel(&op->output, tile, surface);
        for (int pixel = 0, pixels = tile->pixels; pixel < pixels; pixel += QUAD) {
            Quad quad;
            if (kind == FILL) {
                UNROLLED (int part = 0; part < PARTS; part++)
                    quad.parts[part] = splat_byte(*table);
            } else {
                load_quad(&quad, from, &scratch->input, pixel);
            }
            if (kind == LOOK_UP)
                look_up(&quad, table);
            store_quad(&quad, to, &scratch->output, pixel);
        }
    }
}

OUTLINE void look_up_halves(const Operation *op, const Tile *tile) {
    const Scratch *scratch = tile->scratch;
    const uint16_t *table = (const uint16_t *)op->table;
    for (int surface = tile->first_surface; surface < tile->end_surface; surface++) {
        const int8_t *from = first_pixel(&op->input, tile, surface);
        int8_t *to = first_pixel(&op->output, tile, surface);
        for (int pixel = 0; pixel < tile->rows * tile->columns; pixel++) {
            uint16_t values[HALF_LANES];
            memcpy(values, from + scratch->input.offsets[pixel], ATOM);
            UNROLLED (int lane = 0; lane < HALF_LANES; lane++)
                memcpy(to + scratch->output.offsets[pixel] + 2 * lane, &table[values[lane]], 2);
        }
    }
}

OUTLINE void fill_lanes(const Operation *op, const Tile *tile) {
    const int64_t *offsets = tile->scratch->output.offsets;
    const Atom *atoms = (const Atom *)op->table;
    for (int surface = tile->first_surface; surface < tile->end_surface; surface++) {
        Atom kept = surface ? (Atom){0} : atoms[1], filled = ~kept & atoms[0];
        int8_t *first = first_pixel(&op->output, tile, surface);
        for (int pixel = 0, pixels = tile->rows * tile->columns; pixel < pixels; pixel++)
            *(Atom *)(first + offsets[pixel]) = (*(const Atom *)(first + offsets[pixel]) & kept) | filled;
    }
}

INLINE void place_tile(const Operation *op, const Tile *tile) {
    Scratch *scratch = tile->scratch;
    const Window *window = &op->window;
    if (scratch->rows == tile->rows && scratch->columns == tile->columns)
        return;
    scratch->rows = tile->rows;
    scratch->columns = tile->columns;
    find_places(&scratch->output, tile, op->output.line_stride, op->output.pixel_stride);
    if (op->operand.base)
        find_places(&scratch->operand, tile, op->operand.line_stride, op->operand.pixel_stride);
    int64_t line_step = window->line_stride * window->stride[0], pixel_step = window->pixel_stride * window->stride[1];
    if (op->input.base && !window->surfaces)
        find_places(&scratch->input, tile, op->input.line_stride, op->input.pixel_stride);
    else if (op->input.base && op->kind != DEPTHWISE)
        find_places(&scratch->input, tile, line_step, pixel_step);
}

static TARGET void run_item(const Operation *op, int item, Scratch *scratch) {
    if (op->item_atoms) {
        run_move(op, item);
        return;
    }
    int groups = ceil_div(op->surfaces, op->group_surfaces), across = ceil_div(op->output.width, op->tile_columns);
    Tile tile = {.index = item / groups, .first_surface = item % groups * op->group_surfaces, .scratch = scratch};
    tile.end_surface = smaller(tile.first_surface + op->group_surfaces, op->surfaces);
    tile.y = tile.index / across * op->tile_rows;
    tile.x = tile.index % across * op->tile_columns;
    tile.rows = smaller(op->tile_rows, op->output.height - tile.y);
    tile.columns = smaller(op->tile_columns, op->output.width - tile.x);
    tile.pixels = ceil_div(tile.rows * tile.columns, QUAD) * QUAD;
    place_tile(op, &tile);
    switch (op->kind) {
    case DENSE: run_dense(op, &tile); break;
#ifdef MATRIX_DOT
    case MATRIX_DENSE: run_matrix_dense(op, &tile); break;
#endif
    case DEPTHWISE: run_depthwise(op, &tile); break;
    case MAX_POOL: run_pool(op, &tile, true); break;
    case MIN_POOL: run_pool(op, &tile, false); break;
    case FETCH: run_fetch(op, &tile); break;
    case LOOK_UP: run_bytewise(op, &tile, LOOK_UP); break;
    case COPY: run_bytewise(op, &tile, COPY); break;
    case FILL: run_bytewise(op, &tile, FILL); break;
    case FILL_LANES: fill_lanes(op, &tile); break;
    case LOOK_UP_HALVES: look_up_halves(op, &tile); break;
    case REPACK_BYTES: repack_bytes(op, &tile); break;
    case FLOAT_DENSE: run_float_dense(op, &tile); break;
    case FLOAT_REDUCTION: run_float_reduction(op, &tile); break;
    case FLOAT_DEPTHWISE: run_float_depthwise(op, &tile); break;
    case FLOAT_MAX_POOL:
    case FLOAT_MIN_POOL: run_float_pool(op, &tile); break;
    case FLOAT_FETCH: run_float_fetch(op, &tile); break;
    case REPACK_FLOATS: repack_floats(op, &tile); break;
    default: break;
    }
}
