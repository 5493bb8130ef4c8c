/* Strided copies. They use only vectors that every processor of the architecture has. */
#include "packing.h"

#if defined(__x86_64__)
#include <emmintrin.h>
typedef __m128i Vector;
#define ZIP_LOW(a, b, item) ((item) == 1 ? _mm_unpacklo_epi8(a, b) : _mm_unpacklo_epi16(a, b))
#define ZIP_HIGH(a, b, item) ((item) == 1 ? _mm_unpackhi_epi8(a, b) : _mm_unpackhi_epi16(a, b))
#elif defined(__aarch64__)
#include <arm_neon.h>
typedef uint8x16_t Vector;
#define ON_WORDS(zip, a, b) vreinterpretq_u8_u16(zip(vreinterpretq_u16_u8(a), vreinterpretq_u16_u8(b)))
#define ZIP_LOW(a, b, item) ((item) == 1 ? vzip1q_u8(a, b) : ON_WORDS(vzip1q_u16, a, b))
#define ZIP_HIGH(a, b, item) ((item) == 1 ? vzip2q_u8(a, b) : ON_WORDS(vzip2q_u16, a, b))
#endif

/* Runs of `width` to twice as many bytes take two copies of a fixed size, which overlap. */
INLINE void copy_runs(uint8_t *to, int64_t to_step, const uint8_t *from, int64_t from_step, int64_t runs,
                      int64_t bytes, int64_t width) {
    for (; runs--; to += to_step, from += from_step) {
        memcpy(to, from, width);
        if (bytes != width)
            memcpy(to + bytes - width, from + bytes - width, width);
    }
}

static void runs_of(uint8_t *to, int64_t to_step, const uint8_t *from, int64_t from_step, int64_t runs, int64_t bytes) {
#define COPY(bytes, width) copy_runs(to, to_step, from, from_step, runs, bytes, width)
    if (bytes == VECTOR_BYTES)
        COPY(VECTOR_BYTES, VECTOR_BYTES);
    else if (bytes > VECTOR_BYTES)
        COPY(bytes, bytes);
    else if (bytes >= 8)
        COPY(bytes, 8);
    else if (bytes >= 4)
        COPY(bytes, 4);
    else if (bytes == 3)
        COPY(3, 2);
    else if (bytes == 2)
        COPY(2, 2);
    else
        COPY(1, 1);
#undef COPY
}

#ifdef ZIP_LOW
/* Zipping the first half of the vectors with the second, once for each bit of an index, transposes a square. */
INLINE void transpose_square(uint8_t *to, int64_t to_step, const uint8_t *from, int64_t from_step, int item) {
    const int side = VECTOR_BYTES / item;
    Vector lines[VECTOR_BYTES], zipped[VECTOR_BYTES];
    for (int i = 0; i < side; i++)
        memcpy(&lines[i], from + i * from_step, VECTOR_BYTES);
#pragma GCC unroll 4
    for (int bit = 1; bit < side; bit *= 2) {
        for (int i = 0; i < side / 2; i++) {
            zipped[2 * i] = ZIP_LOW(lines[i], lines[i + side / 2], item);
            zipped[2 * i + 1] = ZIP_HIGH(lines[i], lines[i + side / 2], item);
        }
        for (int i = 0; i < side; i++)
            lines[i] = zipped[i];
    }
    for (int i = 0; i < side; i++)
        memcpy(to + i * to_step, &lines[i], VECTOR_BYTES);
}

/* The source has `lines` of `length` neighbouring items, and the target has `length` lines. */
INLINE void transpose(uint8_t *to, int64_t to_step, const uint8_t *from, int64_t from_step, int64_t lines,
                      int64_t length, int item) {
    IN_STEPS(VECTOR_BYTES / item, lines, {
        const int64_t line = at;
        IN_STEPS(VECTOR_BYTES / item, length,
                 transpose_square(to + at * to_step + line * item, to_step, from + line * from_step + at * item,
                                  from_step, item);)
    })
}

static int transposed(Strided to, Strided from, const int64_t sizes[3], int item) {
    for (int along = 1, across = 2; along <= 2; along++, across--) {
        const int64_t lines = sizes[across], length = sizes[along];
        if (item > 2 || from.strides[along] != item || to.strides[across] != item ||
            lines * item < VECTOR_BYTES || length * item < VECTOR_BYTES)
            continue;
        for (int64_t i = 0; i < sizes[0]; i++, to.start += to.strides[0], from.start += from.strides[0])
            if (item == 1)
                transpose(to.start, to.strides[along], from.start, from.strides[across], lines, length, 1);
            else
                transpose(to.start, to.strides[along], from.start, from.strides[across], lines, length, 2);
        return 1;
    }
    return 0;
}
#else
#define transposed(...) 0
#endif

void move(Strided to, Strided from, const int64_t sizes[3], int item) {
    if (transposed(to, from, sizes, item))
        return;
    /* Columns that are neighbours on both sides move as one run. The longest of the loops that are left goes inside. */
    const int64_t run = to.strides[2] == item && from.strides[2] == item ? sizes[2] : 1;
    const int64_t counts[] = {sizes[0], sizes[1], sizes[2] / run};
    const int longer = counts[1] >= counts[0], inner = counts[2] > counts[longer] ? 2 : longer;
    const int outer = inner == 0, middle = inner == 2 ? 1 : 2;
    for (int64_t i = 0; i < counts[outer]; i++)
        for (int64_t j = 0; j < counts[middle]; j++)
            runs_of(to.start + i * to.strides[outer] + j * to.strides[middle], to.strides[inner],
                    from.start + i * from.strides[outer] + j * from.strides[middle], from.strides[inner],
                    counts[inner], run * item);
}
