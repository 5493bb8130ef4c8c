/* What the thread pool and each instruction set's kernels share. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "interface.h"

/* Older compilers come with assemblers that do not know AMX. */
#if defined(__x86_64__) && defined(__linux__) && (__GNUC__ >= 11 || __clang_major__ >= 12)
#define HAS_MATRIX_KERNEL 1
#else
#define HAS_MATRIX_KERNEL 0
#endif

/* Kernels store a quad of pixels at once, and a tile's last quad repeats its last pixel. */
enum { QUAD = 4, CACHE_LINE = 64 };
/* As in npu/description.py and npu/groups.py. */
enum { OPERAND_BLOCK = 8, SPARE_BYTE = 0x55, CHANNEL_GROUP = 32, DEPTHWISE_GROUP_ATOMS = 4 };

/* Where each pixel of a tile lies, from the tile's first. */
typedef struct {
    int64_t offsets[MAX_TILE_PIXELS];
    bool adjacent[MAX_TILE_PIXELS / QUAD];
} Places;

/* One thread's own memory. Consecutive items of an operation reuse what they can of it. */
typedef struct {
    uint64_t turn; /* counts the pool's operations, and so says which one the rest belongs to */
    int rows, columns;
    int window_tile, window_steps;
    Places input, operand, output;
    int32_t feature_sums[MAX_TILE_PIXELS];
    _Alignas(CACHE_LINE) int8_t bytes[];
} Scratch;

struct Kernels {
    void (*run_item)(const Operation *operation, int item, Scratch *scratch);
};

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, portable_kernels;

static inline int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
static inline int smaller(int a, int b) { return a < b ? a : b; }
static inline int larger(int a, int b) { return a > b ? a : b; }

static inline int written_atoms(const Operation *op) { return op->output.count * op->output.height * op->output.width; }

static inline int item_count(const Operation *op) {
    if (op->item_atoms)
        return ceil_div(written_atoms(op), op->item_atoms);
    return ceil_div(op->output.height, op->tile_rows) * ceil_div(op->output.width, op->tile_columns) *
           ceil_div(op->surfaces, op->group_surfaces);
}
