/* Copies tiles. Values are converted in long runs, so a tile whose runs are short is first gathered on the stack. */
#include "packing.h"

#define SHORTEST_RUN 64 /* values; the widest vector */

typedef struct {
    _Alignas(64) uint8_t stored[2 * TILE_VALUES], host[4 * TILE_VALUES], bytes[TILE_VALUES];
} Stage;

typedef struct {
    const Conversions *with;
    const Transfer *transfer;
    int storing;
    Stage *stage;
} Pass;

const Conversions *find_conversions(const char *instruction_set) {
#if defined(__x86_64__)
    if (!strcmp(instruction_set, "avx512") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vbmi"))
        return &avx512_conversions;
    if (!strcmp(instruction_set, "avx2") && __builtin_cpu_supports("avx2")) /* every such processor has F16C */
        return &avx2_conversions;
#elif defined(__aarch64__)
    if (!strcmp(instruction_set, "neon"))
        return &neon_conversions;
#endif
    return strcmp(instruction_set, "portable") ? NULL : &portable_conversions;
}

static int convert_run(const Pass *pass, void *host, void *stored, int64_t count) {
    const Conversions *with = pass->with;
    const Transfer *transfer = pass->transfer;
    void *to = pass->storing ? stored : host, *from = pass->storing ? host : stored, *bytes = pass->stage->bytes;
    if (transfer->half_table)
        return look_up_halves(to, from, count, transfer->half_table);
    if (transfer->stored_bytes == 2)
        return pass->storing ? with->to_half(to, from, count) : with->from_half(to, from, count);
    if (transfer->host_is_float && pass->storing) {
        with->quantize(transfer->table ? bytes : to, from, count, transfer->scale, transfer->zero);
        if (transfer->table)
            with->look_up(to, bytes, count, transfer->table);
    } else if (transfer->host_is_float) {
        if (transfer->table)
            with->look_up(bytes, from, count, transfer->table);
        with->dequantize(to, transfer->table ? bytes : from, count, transfer->scale, transfer->zero);
    } else if (transfer->table) {
        with->look_up(to, from, count, transfer->table);
    } else {
        with->flip(to, from, count, transfer->flip);
    }
    return 0;
}

/* The outermost axis from which on the values are neighbours; 3 if not even the columns are. */
static int first_dense_axis(Strided side, const int64_t sizes[3], int item) {
    int axis = 3;
    for (int64_t run = item; axis && (sizes[axis - 1] == 1 || side.strides[axis - 1] == run); run *= sizes[axis])
        axis--;
    return axis;
}

static int64_t values_from(int axis, const int64_t sizes[3]) {
    return axis == 3 ? 1 : sizes[axis] * values_from(axis + 1, sizes);
}

/* The side itself if its runs are long, or else the stage in its place. */
static Strided in_long_runs(Strided side, uint8_t *stage, const int64_t sizes[3], int item) {
    const int axis = first_dense_axis(side, sizes, item);
    if (!axis || values_from(axis, sizes) >= SHORTEST_RUN)
        return side;
    return (Strided){stage, {sizes[1] * sizes[2] * item, sizes[2] * item, item}};
}

static int copy_tile(const Pass *pass, Strided host, Strided stored, const int64_t sizes[3]) {
    const Transfer *transfer = pass->transfer;
    const int host_item = transfer->host_is_float ? 4 : 1, stored_item = transfer->stored_bytes;
    const Strided host_runs = in_long_runs(host, pass->stage->host, sizes, host_item);
    const Strided stored_runs = in_long_runs(stored, pass->stage->stored, sizes, stored_item);
    const int host_is_staged = host_runs.start != host.start, stored_is_staged = stored_runs.start != stored.start;
    if (host_item == stored_item && !transfer->table && !transfer->flip) {
        move(pass->storing ? stored : host, pass->storing ? host : stored, sizes, host_item);
        return 0;
    }
    if (pass->storing && host_is_staged)
        move(host_runs, host, sizes, host_item);
    if (!pass->storing && stored_is_staged)
        move(stored_runs, stored, sizes, stored_item);

    const int host_axis = first_dense_axis(host_runs, sizes, host_item);
    const int stored_axis = first_dense_axis(stored_runs, sizes, stored_item);
    const int axis = host_axis > stored_axis ? host_axis : stored_axis;
    const int64_t run = values_from(axis, sizes);
    int extreme = 0;
    for (int64_t plane = 0; plane < (axis > 0 ? sizes[0] : 1); plane++)
        for (int64_t row = 0; row < (axis > 1 ? sizes[1] : 1); row++)
            extreme |= convert_run(pass, host_runs.start + plane * host_runs.strides[0] + row * host_runs.strides[1],
                                   stored_runs.start + plane * stored_runs.strides[0] + row * stored_runs.strides[1],
                                   run);

    if (pass->storing && stored_is_staged)
        move(stored, stored_runs, sizes, stored_item);
    if (!pass->storing && host_is_staged)
        move(host, host_runs, sizes, host_item);
    return extreme;
}

static int copy(const Conversions *with, const Transfer *transfers, int count, uint8_t *host, uint8_t *mapping,
                int storing) {
    Stage stage;
    int extreme = 0;
    for (const Transfer *transfer = transfers; transfer < transfers + count; transfer++) {
        const Pass pass = {with, transfer, storing, &stage};
        const int host_item = transfer->host_is_float ? 4 : 1, stored_item = transfer->stored_bytes;
        Strided on_host, stored;
        int64_t sizes[3];
        for (int axis = 0; axis < 3; axis++) {
            sizes[axis] = transfer->axes[axis].size;
            on_host.strides[axis] = transfer->axes[axis].host * host_item;
            stored.strides[axis] = transfer->axes[axis].stored * stored_item;
        }
        for (int64_t tile = 0; tile < transfer->tiles; tile++) {
            on_host.start = host + transfer->starts[2 * tile] * host_item;
            stored.start = mapping + transfer->starts[2 * tile + 1] * stored_item;
            extreme |= copy_tile(&pass, on_host, stored, sizes);
        }
    }
    return extreme;
}

int store(const Conversions *with, const Transfer *transfers, int count, void *host, void *mapping) {
    return copy(with, transfers, count, host, mapping, 1);
}

int fetch(const Conversions *with, const Transfer *transfers, int count, void *host, void *mapping) {
    return copy(with, transfers, count, host, mapping, 0);
}
