/* Converts a frame to a model's input, as convert.c does. opencl.py puts arithmetic.h before this file.
 *
 * Between the kernels a picture is [row][channel][column], in whole vectors of 16 columns. `across` is the number of
 * work-items that a row needs.
 */

static uchar16 to_bytes(int16 weighted)
{
    return convert_uchar16_sat((weighted + (1 << (BITS - 1))) >> BITS);
}

/* Every third byte of 48. */
static void split_triples(global const uchar *pixels, int16 *first, int16 *second, int16 *third)
{
    uchar16 a = vload16(0, pixels), b = vload16(1, pixels), c = vload16(2, pixels);
    *first = convert_int16((uchar16)(a.s0369, a.scf, b.s258b, b.se, c.s147a, c.sd));
    *second = convert_int16((uchar16)(a.s147a, a.sd, b.s0369, b.scf, c.s258b, c.se));
    *third = convert_int16((uchar16)(a.s258b, a.se, b.s147a, b.sd, c.s0369, c.scf));
}

/* `chroma` alternates U and V, one pair for two pixels. */
static void yuv_to_rgb(uchar16 luma, uchar16 chroma, int16 *red, int16 *green, int16 *blue)
{
    int16 y = (convert_int16(luma) - 16) * LUMA;
    int16 u = convert_int16(chroma.s0022446688aaccee) - 128, v = convert_int16(chroma.s1133557799bbddff) - 128;
    *red = convert_int16(to_bytes(y + RED_V * v));
    *green = convert_int16(to_bytes(y - GREEN_U * u - GREEN_V * v));
    *blue = convert_int16(to_bytes(y + BLUE_U * u));
}

kernel void to_planes(global const uchar *frame, global uchar16 *planes, uint across, uint layout, uint stride,
                      uint chroma_stride, uint channels)
{
    size_t x = get_global_id(0), y = get_global_id(1);
    if (x >= across)
        return;
    global const uchar *row = frame + y * stride;
    int16 red, green, blue;
    if (layout == YUYV) {
        uchar16 left = vload16(2 * x, row), right = vload16(2 * x + 1, row);
        yuv_to_rgb((uchar16)(left.even, right.even), (uchar16)(left.odd, right.odd), &red, &green, &blue);
    } else if (layout == NV12) {
        global const uchar *chroma = frame + get_global_size(1) * stride + y / 2 * chroma_stride;
        yuv_to_rgb(vload16(x, row), vload16(x, chroma), &red, &green, &blue);
    } else if (layout == BGR) {
        split_triples(row + 48 * x, &blue, &green, &red);
    } else {
        split_triples(row + 48 * x, &red, &green, &blue);
    }

    planes += y * channels * across + x;
    if (channels == 1) {
        planes[0] = to_bytes(GREY_RED * red + GREY_GREEN * green + GREY_BLUE * blue);
    } else {
        planes[0] = convert_uchar16(red);
        planes[across] = convert_uchar16(green);
        planes[2 * across] = convert_uchar16(blue);
    }
}

/* A tap is an old pixel's index and its weight. */
kernel void resize_down(global const uchar16 *planes, global uchar16 *resized, global const int2 *taps, uint across,
                        uint tap_count)
{
    size_t x = get_global_id(0), y = get_global_id(1);
    if (x >= across)
        return;
    int16 total = 0;
    for (uint i = 0; i < tap_count; i++) {
        int2 tap = taps[y * tap_count + i];
        total += convert_int16(planes[tap.x * across + x]) * tap.y;
    }
    resized[y * across + x] = to_bytes(total);
}

/* Also interleaves the channels, and quantises through each one's `levels`. */
kernel void resize_across(global const uchar *planes, global uchar *result, global const int2 *taps,
                          global const uchar *levels, uint across, uint tap_count, uint pitch, uint channels,
                          uint level_bytes)
{
    size_t x = get_global_id(0), y = get_global_id(1);
    if (x >= across)
        return;
    for (uint channel = 0; channel < channels; channel++) {
        global const uchar *row = planes + (y * channels + channel) * pitch;
        int total = 1 << (BITS - 1);
        for (uint i = 0; i < tap_count; i++) {
            int2 tap = taps[x * tap_count + i];
            total += row[tap.x] * tap.y;
        }
        global uchar *value = result + ((y * across + x) * channels + channel) * level_bytes;
        for (uint byte = 0; byte < level_bytes; byte++)
            value[byte] = levels[(256 * channel + (total >> BITS)) * level_bytes + byte];
    }
}
