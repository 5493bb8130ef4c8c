/* Converts a frame to a model's input on the CPU, a row at a time, so that the work stays in the cache.
 *
 * The loops are plain enough for a compiler to vectorise, for SSE and for NEON alike.
 */

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "../arithmetic.h"

#define KEPT_ROWS 32 /* converted rows, since neighbouring rows of the result share most of theirs */

/* An old pixel's index, and its weight. */
typedef struct {
    int32_t index, weight;
} Tap;

/* cpu.py has the same fields. */
typedef struct {
    int64_t layout, frame_width, frame_height, stride, chroma_stride;
    int64_t height, width, channels, level_bytes, row_tap_count, column_tap_count;
    const Tap *row_taps, *column_taps;
    const uint8_t *levels;
} FrameRecipe;

static inline uint8_t to_byte(int32_t weighted)
{
    int16_t value = (weighted + (1 << (BITS - 1))) >> BITS;
    value = value < 0 ? 0 : value;
    return value > 255 ? 255 : value;
}

/* Writes two pixels of each plane. They share their chroma. */
static inline void convert_pair(uint8_t first, uint8_t second, uint8_t stored_u, uint8_t stored_v, uint8_t *red,
                                uint8_t *green, uint8_t *blue)
{
    int16_t u = stored_u - 128, v = stored_v - 128, luma[2] = {first - 16, second - 16};
    for (int i = 0; i < 2; i++) {
        red[i] = to_byte(luma[i] * LUMA + v * RED_V);
        green[i] = to_byte(luma[i] * LUMA - u * GREEN_U - v * GREEN_V);
        blue[i] = to_byte(luma[i] * LUMA + u * BLUE_U);
    }
}

/* Converts row y into a plane for each colour. For a grey input, the first plane then gets the grey. */
static void convert_row(const FrameRecipe *recipe, const uint8_t *restrict frame, size_t y, uint8_t *restrict red,
                        uint8_t *restrict green, uint8_t *restrict blue)
{
    size_t width = recipe->frame_width;
    const uint8_t *row = frame + y * recipe->stride;
    if (recipe->layout == YUYV) {
        for (size_t x = 0; x < width; x += 2)
            convert_pair(row[2 * x], row[2 * x + 2], row[2 * x + 1], row[2 * x + 3], red + x, green + x, blue + x);
    } else if (recipe->layout == NV12) {
        /* After an odd width's last pixel comes the next row or the chroma, so that read is within the frame. */
        const uint8_t *chroma = frame + recipe->frame_height * recipe->stride + y / 2 * recipe->chroma_stride;
        for (size_t x = 0; x < width; x += 2)
            convert_pair(row[x], row[x + 1], chroma[x], chroma[x + 1], red + x, green + x, blue + x);
    } else {
        uint8_t *first = recipe->layout == RGB ? red : blue, *last = recipe->layout == RGB ? blue : red;
        for (size_t x = 0; x < width; x++) {
            first[x] = row[3 * x];
            green[x] = row[3 * x + 1];
            last[x] = row[3 * x + 2];
        }
    }
    if (recipe->channels == 1)
        for (size_t x = 0; x < width; x++)
            red[x] = to_byte(red[x] * GREY_RED + green[x] * GREY_GREEN + blue[x] * GREY_BLUE);
}

static void add_weighted(int32_t *restrict totals, const uint8_t *restrict values, int16_t weight, size_t count)
{
    for (size_t x = 0; x < count; x++)
        totals[x] += values[x] * weight;
}

/* Also interleaves the planes, and quantises through each channel's levels. */
static inline void resize_across(const FrameRecipe *recipe, size_t channels, size_t level_bytes,
                                 const uint8_t *restrict planes, size_t pitch, uint8_t *restrict result)
{
    const Tap *tap = recipe->column_taps;
    for (int64_t x = 0; x < recipe->width; x++) {
        int32_t totals[3] = {0};
        for (int64_t i = 0; i < recipe->column_tap_count; i++, tap++)
            for (size_t channel = 0; channel < channels; channel++)
                totals[channel] += planes[channel * pitch + tap->index] * tap->weight;
        for (size_t channel = 0; channel < channels; channel++, result += level_bytes) {
            size_t value = (totals[channel] + (1 << (BITS - 1))) >> BITS;
            memcpy(result, recipe->levels + (256 * channel + value) * level_bytes, level_bytes);
        }
    }
}

/* Returns 0, or -1 if there is no memory. */
int convert_frame(const FrameRecipe *recipe, const uint8_t *frame, uint8_t *result)
{
    size_t pitch = recipe->frame_width + recipe->frame_width % 2, count = recipe->channels * pitch;
    int32_t *totals = calloc(1, 3 * pitch * (sizeof *totals + 1 + KEPT_ROWS));
    if (!totals)
        return -1;
    uint8_t *squeezed = (uint8_t *)(totals + 3 * pitch), *kept = squeezed + 3 * pitch;
    int32_t kept_indices[KEPT_ROWS];
    memset(kept_indices, -1, sizeof kept_indices);

    const Tap *tap = recipe->row_taps;
    for (int64_t y = 0; y < recipe->height; y++) {
        memset(totals, 0, count * sizeof *totals);
        for (int64_t i = 0; i < recipe->row_tap_count; i++, tap++) {
            if (!tap->weight)
                continue;
            size_t slot = tap->index % KEPT_ROWS;
            uint8_t *planes = kept + slot * 3 * pitch;
            if (kept_indices[slot] != tap->index)
                convert_row(recipe, frame, tap->index, planes, planes + pitch, planes + 2 * pitch);
            kept_indices[slot] = tap->index;
            add_weighted(totals, planes, tap->weight, count);
        }
        for (size_t x = 0; x < count; x++)
            squeezed[x] = to_byte(totals[x]);
        /* With constant sizes, the compiler unrolls the usual inputs' loops. */
        if (recipe->channels == 3 && recipe->level_bytes == 1)
            resize_across(recipe, 3, 1, squeezed, pitch, result);
        else if (recipe->channels == 3 && recipe->level_bytes == 4)
            resize_across(recipe, 3, 4, squeezed, pitch, result);
        else
            resize_across(recipe, recipe->channels == 3 ? 3 : 1, recipe->level_bytes, squeezed, pitch, result);
        result += recipe->width * recipe->channels * recipe->level_bytes;
    }
    free(totals);
    return 0;
}
