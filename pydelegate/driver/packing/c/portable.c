/* The conversions one value at a time: the definition of the others, and what they use for short runs. */
#include <math.h>

#include "packing.h"

#define SMALLEST_NORMAL_HALF 0x1p-14f
#define SUBNORMAL_HALF_STEP 0x1p-24f
#define FIRST_INFINITE_HALF 65520.0f
#define HALF_INFINITY 0x7c00
#define HALF_NAN 0x7e00
#define FEWER_FRACTION_BITS 13
#define EXPONENT_BIAS_GAP ((127u - 15u) << 23)

static void flip(uint8_t *to, const uint8_t *from, int64_t count, uint8_t bits) {
    for (int64_t i = 0; i < count; i++)
        to[i] = from[i] ^ bits;
}

static void look_up(uint8_t *to, const uint8_t *from, int64_t count, const uint8_t *table) {
    for (int64_t i = 0; i < count; i++)
        to[i] = table[from[i]];
}

static void quantize(int8_t *to, const float *from, int64_t count, float scale, int zero) {
    const float low = INT8_MIN - zero, high = INT8_MAX - zero;
    for (int64_t i = 0; i < count; i++) {
        float steps = from[i] / scale;
        steps = steps > low ? steps : low; /* NaN too */
        steps = steps < high ? steps : high;
        to[i] = (int)(steps + copysignf(JUST_UNDER_HALF, steps)) + zero;
    }
}

static void dequantize(float *to, const int8_t *from, int64_t count, float scale, int zero) {
    for (int64_t i = 0; i < count; i++)
        to[i] = (from[i] - zero) * scale;
}

static uint16_t half_magnitude(float size) {
    if (!(size < FIRST_INFINITE_HALF))
        return isnan(size) ? HALF_NAN : HALF_INFINITY;
    if (size < SMALLEST_NORMAL_HALF)
        return lrintf(size / SUBNORMAL_HALF_STEP);
    uint32_t bits;
    memcpy(&bits, &size, sizeof bits);
    bits += (1u << (FEWER_FRACTION_BITS - 1)) - 1 + (bits >> FEWER_FRACTION_BITS & 1); /* ties go to even */
    return (bits - EXPONENT_BIAS_GAP) >> FEWER_FRACTION_BITS;
}

static float float_magnitude(uint16_t size) {
    if (size >= HALF_INFINITY)
        return size == HALF_INFINITY ? INFINITY : NAN;
    if (size < SMALLEST_NORMAL_HALF / SUBNORMAL_HALF_STEP)
        return size * SUBNORMAL_HALF_STEP;
    const uint32_t bits = ((uint32_t)size << FEWER_FRACTION_BITS) + EXPONENT_BIAS_GAP;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int to_half(uint16_t *to, const float *from, int64_t count) {
    int extreme = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint16_t size = half_magnitude(fabsf(from[i]));
        to[i] = signbit(from[i]) ? size + HALF_MAGNITUDE + 1 : size;
        extreme |= size >= LARGEST_HALF_BITS;
    }
    return extreme;
}

static int from_half(float *to, const uint16_t *from, int64_t count) {
    int extreme = 0;
    for (int64_t i = 0; i < count; i++) {
        const uint16_t size = from[i] & HALF_MAGNITUDE;
        to[i] = from[i] == size ? float_magnitude(size) : -float_magnitude(size);
        extreme |= size >= LARGEST_HALF_BITS;
    }
    return extreme;
}

int look_up_halves(float *restrict to, const uint16_t *restrict from, int64_t count, const float *restrict table) {
    int16_t largest = 0;
    for (int64_t i = 0; i < count; i++) {
        const int16_t size = from[i] & HALF_MAGNITUDE;
        largest = size > largest ? size : largest;
    }
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; i++)
        to[i] = table[from[i]];
    return largest >= LARGEST_HALF_BITS;
}

const Conversions portable_conversions = {flip, look_up, quantize, dequantize, to_half, from_half};
