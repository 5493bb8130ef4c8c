/* The DPU: everything between a sum and memory. engines/reference/ is the specification. */

#define WIDE convert_long4

/* x / 2^shift, to the nearest integer, ties to even. */
static long4 round_shift(long4 x, int shift)
{
    long mask = (1L << shift) - 1;
    return (x + (mask >> 1) + ((x >> shift) & (mask & 1))) >> shift;
}

static int4 saturate(long4 x)
{
    return convert_int4(clamp(x, (long)INT_MIN, (long)INT_MAX));
}

static int4 to_integers(float4 x)
{
    return select(convert_int4_sat_rte(x), (int4)0, isnan(x));
}

static int4 gather(global const int *entries, int4 index)
{
    return (int4)(entries[index.x], entries[index.y], entries[index.z], entries[index.w]);
}

static int4 look_up(global const Task *task, global const int *entries, int4 x)
{
    int4 inside = clamp(x, -TABLE_LIMIT, TABLE_LIMIT);
    /* The positive table follows the negative one, and both have an entry for zero. */
    int4 index = (inside >> TABLE_STEP_BITS) + select((int4)TABLE_ENTRIES, (int4)(TABLE_ENTRIES - 1), inside < 0);
    int4 fraction = inside & ((1 << TABLE_STEP_BITS) - 1);
    int4 left = gather(entries, index), right = gather(entries, index + min(fraction, 1));
    long4 y = WIDE(left + ((right - left) * fraction >> TABLE_STEP_BITS));
    y += round_shift(WIDE(min(x - inside, 0)) * (long)task->slope_below, task->shift_below);
    y += round_shift(WIDE(max(x - inside, 0)) * (long)task->slope_above, task->shift_above);
    return saturate(y);
}

static char4 narrow(long4 x)
{
    return convert_char4(clamp(x, -128L, 127L));
}

#if FLOATS
typedef float4 Values;

/* fmax and fmin would drop a NaN. */
static Values larger(Values a, Values b)
{
    return select(b, a, a > b || isnan(a));
}

static Values smaller(Values a, Values b)
{
    return select(b, a, a < b || isnan(a));
}

static Values run_stage(global const Stage *stage, Values x, int4 addend, int4 multiplier, bool adds_first)
{
    Values a = as_float4(addend), m = as_float4(multiplier);
    if (stage->prelu)
        x = select(x, x * m, x < 0);
    else
        x = adds_first ? (x + a) * m : x * m + a;
    if (stage->relu)
        x = larger(x, 0);
    return stage->limited ? smaller(x, as_float(stage->limit)) : x;
}

/* A device's own quotient may be a few places off, which one step of Newton's method mends. */
static Values divide(Values a, Values b)
{
    Values rough = a / b, mended = fma(fma(-rough, b, a), 1 / b, rough);
    return select(rough, mended, isfinite(mended));
}

static Values combine(global const Task *task, Values x, Values operand)
{
    switch (task->combine) {
    case COMBINE_MAX: return larger(x, operand);
    case COMBINE_MIN: return smaller(x, operand);
    case COMBINE_ADD: return x + operand;
    case COMBINE_SUBTRACT: return x - operand;
    case COMBINE_DIVIDE: return divide(x, operand);
    default: return x * operand;
    }
}
#else
typedef int4 Values;
#define larger max
#define smaller min

static Values run_stage(global const Stage *stage, Values x, int4 addend, int4 multiplier, bool adds_first)
{
    if (stage->prelu)
        multiplier = select((int4)1, multiplier, x < 0);
    long4 wide = WIDE(x) * WIDE(multiplier) + (adds_first ? WIDE(addend) * WIDE(multiplier) : WIDE(addend));
    if (stage->shift != stage->negative_shift)
        wide = select(round_shift(wide, stage->shift), round_shift(wide, stage->negative_shift), wide < 0);
    else if (stage->shift)
        wide = round_shift(wide, stage->shift);
    x = saturate(wide);
    if (stage->relu)
        x = max(x, 0);
    return stage->limited ? min(x, stage->limit) : x;
}

static Values combine(global const Task *task, Values x, Values operand)
{
    long4 scaled = (WIDE(operand) + (long)task->operand_offset) * (long)task->operand_scale;
    operand = saturate(round_shift(scaled, task->operand_shift));
    switch (task->combine) {
    case COMBINE_MAX: return max(x, operand);
    case COMBINE_MIN: return min(x, operand);
    case COMBINE_ADD: return add_sat(x, operand);
    case COMBINE_SUBTRACT: return sub_sat(x, operand);
    default: return saturate(WIDE(x) * WIDE(operand));
    }
}
#endif

static global uchar *output_address(Place place, global uchar *outputs)
{
    return outputs + (place.channels->output + place.y * place.task->out_line + place.x * place.task->out_pixel);
}

static void store_floats(float4 x, global uchar *address)
{
#if OUTPUT_BYTES == 4
    *(global float4 *)address = x;
#elif OUTPUT_BYTES == 2
    vstore_half4_rte(x, 0, (global half *)address);
#else
    *(global char4 *)address = narrow(WIDE(to_integers(x)));
#endif
}

/* The output converter, which only integers pass through. */
static void convert_and_store(global const Task *task, int4 x, global uchar *address)
{
    long4 scaled = round_shift(WIDE(x) * (long)task->out_scale, task->out_shift) + (long)task->out_offset;
#if FLOAT_OUTPUT
    store_floats(convert_float4_rte(saturate(scaled)), address);
    if (task->minus_exp) { /* the exponent wraps */
        ushort4 bits = *(global ushort4 *)address, sign = 0x8000;
        *(global ushort4 *)address = (bits & sign) | ((bits - (ushort4)(task->minus_exp << 10)) & ~sign);
    }
#elif OUTPUT_BYTES == 4
    *(global int4 *)address = saturate(scaled);
#else
    *(global char4 *)address = narrow(scaled);
#endif
}

/* After the quad is written. */
static void fill_lanes(Place place, global uchar *outputs)
{
    for (int lane = max(place.task->first_filled - 4 * place.quad, 0); lane < 4; lane++)
        ((global Bits *)output_address(place, outputs))[lane] = place.task->fill;
}

/* Takes a sum through the task's stages, bias first, and writes it. */
static void finish(global const uint4 *constants, Place place, Sums x, global const uchar *operands,
                   global uchar *outputs)
{
    if (!place.exists)
        return;
    global const Task *task = place.task;
    global const Channels *channels = place.channels;
    global uchar *address = output_address(place, outputs);
    if (place.spare) {
        for (int word = 0; word < OUTPUT_BYTES; word++)
            ((global uchar4 *)address)[word] = (uchar4)SPARE_BYTE;
        return;
    }
#if !FLOATS
    if (task->truncate)
        x = convert_int4(round_shift(WIDE(x), task->truncate));
#endif
    if (task->bs.enabled)
        x = run_stage(&task->bs, x, channels->bs_addend, channels->bs_multiplier, true);
    if (task->bn.enabled)
        x = run_stage(&task->bn, x, channels->bn_addend, channels->bn_multiplier, false);
#if FLOATS
    if (task->table) {
        /* After a table, the element-wise step can only be a maximum with zero. */
        int4 entries = look_up(task, CONSTANT(int, task->table), to_integers(x));
        convert_and_store(task, task->combine || task->relu ? max(entries, 0) : entries, address);
        fill_lanes(place, outputs);
        return;
    }
#else
    if (task->table)
        x = look_up(task, CONSTANT(int, task->table), x);
#endif
    if (task->combine) {
        uint offset = channels->operand + place.y * task->operand_line + place.x * task->operand_pixel;
        x = combine(task, x, task->operand_in_memory ? load_quad(operands + offset) : (Values)task->operand);
    }
    if (task->relu)
        x = larger(x, 0);
#if FLOATS
    store_floats(x, address);
#else
    convert_and_store(task, x, address);
#endif
    fill_lanes(place, outputs);
}
