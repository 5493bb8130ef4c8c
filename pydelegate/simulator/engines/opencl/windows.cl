/* The tasks in which a channel depends on that channel alone. */

static Place find_window(global const uint4 *constants, uint first_tile)
{
    return find_place(constants, CONSTANT(Tile, first_tile)[get_group_id(0)], WINDOW_PIXELS);
}

/* One term of a window, or `pad`. The load has no branch, so that several can be in flight. */
static Sums load_tap(global const uint4 *constants, Place place, global const uchar *features, int tap, Sums pad)
{
    uint offset;
    bool inside = find_input(place.task, place.y, place.x, CONSTANT(Term, place.task->terms)[tap], &offset);
    Sums value = load_quad(features + (place.channels->features + (inside ? offset : 0)));
    return inside ? value : pad;
}

KERNEL(depthwise)
{
    Place place = find_window(constants, first_tile);
    global const Task *task = place.task;
    int taps = place.exists && !place.spare ? task->term_count : 0;
    Sums sums = 0, pad = pad_quad(place.channels->pad);
#pragma unroll 3
    for (int tap = 0; tap < taps; tap++) {
        Sums x = load_tap(constants, place, features, tap, pad);
        int quad = tap * task->real_quads + place.quad;
#if FLOATS
        sums += x * load_quad(CONSTANT(uchar, task->weights) + quad * QUAD_BYTES);
#else
        Sums weight = convert_int4(CONSTANT(short4, task->weights)[quad]);
        sums = wrapping_add(sums, x * (weight + place.channels->weight_offset));
#endif
    }
    finish(constants, place, sums, operands, outputs);
}

/* The DPU alone: element-wise operations, tables, copies and unpooling. */
KERNEL(elementwise)
{
    Place place = find_window(constants, first_tile);
    if (!place.exists)
        return;
    global const Task *task = place.task;
    uint offset = place.channels->features + place.y * task->in_line + place.x / task->upsampling_x * task->in_pixel;
    finish(constants, place, place.spare ? (Sums)0 : load_quad(features + offset), operands, outputs);
}

/* Only a convolution has results wider than its input. */
#if INPUT_BYTES == OUTPUT_BYTES
KERNEL(pool)
{
    Place place = find_window(constants, first_tile);
    if (!place.exists)
        return;
    global const Task *task = place.task;
    bool average = task->pooling == POOLING_AVERAGE, maximum = task->pooling == POOLING_MAX;
    Sums result = average ? 0 : maximum ? LOWEST : HIGHEST;
    Sums pad = average ? pad_quad(place.channels->pad) : result;
#pragma unroll 4
    for (int tap = 0; tap < task->term_count; tap++) {
        Sums x = load_tap(constants, place, features, tap, pad);
        result = average ? result + x : maximum ? larger(result, x) : smaller(result, x);
    }
#if FLOATS
    if (average) {
        float y = vload_half(0, (global const half *)&task->reciprocal_y);
        float x = vload_half(0, (global const half *)&task->reciprocal_x);
        result = result * (y * x) * 0x1p-32f;
    }
    store_floats(result, output_address(place, outputs));
#else
    long4 wide = WIDE(result);
    if (average)
        wide = round_shift(wide * ((long)task->reciprocal_y * task->reciprocal_x), 32);
    *(global char4 *)output_address(place, outputs) = narrow(wide);
#endif
    fill_lanes(place, outputs);
}
#endif
