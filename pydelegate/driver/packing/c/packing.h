#pragma once

#include <stdint.h>
#include <string.h>

#include "interface.h"

#define INLINE static inline __attribute__((always_inline))
#define VECTOR_BYTES 16 /* in every processor of either architecture, and in one of the NPU's atoms */
#define LARGEST_HALF_BITS 0x7bff
#define HALF_MAGNITUDE 0x7fff
#define JUST_UNDER_HALF 0x1.fffffep-2f /* adding it and truncating rounds halves away from zero, as TFLite does */

/* Each works on `count` neighbouring values. Those of halves return whether they met an extreme one. */
struct Conversions {
    void (*flip)(uint8_t *to, const uint8_t *from, int64_t count, uint8_t bits);
    void (*look_up)(uint8_t *to, const uint8_t *from, int64_t count, const uint8_t *table);
    void (*quantize)(int8_t *to, const float *from, int64_t count, float scale, int zero);
    void (*dequantize)(float *to, const int8_t *from, int64_t count, float scale, int zero);
    int (*to_half)(uint16_t *to, const float *from, int64_t count);
    int (*from_half)(float *to, const uint16_t *from, int64_t count);
};

extern const Conversions portable_conversions, avx2_conversions, avx512_conversions, neon_conversions;

/* As from_half, through a table. No instruction set has a quicker way than one value at a time. */
int look_up_halves(float *to, const uint16_t *from, int64_t count, const float *table);

/* Three nested loops over memory, the outermost first. The strides count bytes. */
typedef struct {
    uint8_t *start;
    int64_t strides[3];
} Strided;

void move(Strided to, Strided from, const int64_t sizes[3], int item_bytes);

/* Runs its body for each `at` that starts `width` values, and makes the last step overlap the one before it. So the
   source and the target must not overlap, and `count` is at least `width`. */
#define IN_STEPS(width, count, ...)                                                                                    \
    for (int64_t next = 0; next < (count); next += (width)) {                                                          \
        const int64_t at = next + (width) <= (count) ? next : (count) - (width);                                       \
        __VA_ARGS__                                                                                                    \
    }
