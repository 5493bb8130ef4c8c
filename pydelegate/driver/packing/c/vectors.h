/* The vectors that a head's tasks are written in: NEON's on arm64, and SSE2's on x86-64. Both give the same bytes. */
#pragma once

#include <math.h>

#include "packing.h"

#define FLOAT_LANES 4
#define SIGN_BIT 0x80
#define ROUNDER 0x1.8p23f /* a sum with it has no fraction bits */

typedef uint8_t Bytes __attribute__((vector_size(VECTOR_BYTES)));
typedef float Floats __attribute__((vector_size(VECTOR_BYTES)));

INLINE Floats splat(float value) { return value - (Floats){0}; }

#if defined(__aarch64__)
#include <arm_neon.h>

INLINE Bytes larger_bytes(Bytes a, Bytes b) { return (Bytes)vmaxq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE uint8_t largest_byte(Bytes bytes) { return vmaxvq_u8((uint8x16_t)bytes); }
INLINE Floats larger(Floats a, Floats b) { return (Floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats smaller(Floats a, Floats b) { return (Floats)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE Floats nearest(Floats values) { return (Floats)vrndnq_f32((float32x4_t)values); }

#elif defined(__x86_64__)
#include <emmintrin.h>

INLINE Bytes larger_bytes(Bytes a, Bytes b) { return (Bytes)_mm_max_epu8((__m128i)a, (__m128i)b); }
INLINE Floats larger(Floats a, Floats b) { return _mm_max_ps(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return _mm_min_ps(a, b); }
INLINE Floats nearest(Floats values) { return values + ROUNDER - ROUNDER; }

INLINE uint8_t largest_byte(Bytes bytes) {
    bytes = larger_bytes(bytes, (Bytes)_mm_srli_si128((__m128i)bytes, 8));
    bytes = larger_bytes(bytes, (Bytes)_mm_srli_si128((__m128i)bytes, 4));
    bytes = larger_bytes(bytes, (Bytes)_mm_srli_si128((__m128i)bytes, 2));
    return larger_bytes(bytes, (Bytes)_mm_srli_si128((__m128i)bytes, 1))[0];
}

#else
INLINE Bytes larger_bytes(Bytes a, Bytes b) { return b ^ ((a ^ b) & (Bytes)(a > b)); }
INLINE Floats larger(Floats a, Floats b) { return (Floats)((Bytes)b ^ (((Bytes)a ^ (Bytes)b) & (Bytes)(a > b))); }
INLINE Floats smaller(Floats a, Floats b) { return -larger(-a, -b); }
INLINE Floats nearest(Floats values) { return values + ROUNDER - ROUNDER; }

INLINE uint8_t largest_byte(Bytes bytes) {
    uint8_t largest = 0;
    for (int lane = 0; lane < VECTOR_BYTES; lane++)
        largest = bytes[lane] > largest ? bytes[lane] : largest;
    return largest;
}
#endif

INLINE Bytes load_bytes(const uint8_t *from) {
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return bytes;
}

/* Compilers vectorise the loops that call these two. NaN becomes the lower bound. */
INLINE float clamped(float value, Rounding rounding) {
    value = value > rounding.low ? value : rounding.low;
    return value < rounding.high ? value : rounding.high;
}

INLINE int8_t rounded(float steps, Rounding rounding) {
    steps = clamped(steps, rounding);
    return (int)(steps + copysignf(JUST_UNDER_HALF, steps)) + rounding.zero;
}
