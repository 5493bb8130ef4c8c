/* A head's tasks that make one value of each row, which they read where the NPU left it.

   Most transpose a block of pixels first. Each channel is then a line, and a vector serves several rows at once. */
#include "vectors.h"

#define BLOCK 64 /* pixels */
#define LINE_VECTORS (BLOCK / FLOAT_LANES)
#define CHAINS 4 /* sums that are kept apart, so that no addition waits for the one before it */
#define PROBABILITY_STEPS 256.0f

typedef union {
    float values[BLOCK];
    Floats vectors[LINE_VECTORS];
} Line;

typedef struct {
    _Alignas(64) uint16_t transposed[(MOST_BINS + VECTOR_BYTES) * BLOCK], converted[MOST_BINS * BLOCK];
    Line lines[MOST_BINS];
} Stage;

/* Up to BLOCK neighbouring pixels of a run. */
typedef struct {
    const Conversions *with;
    const Rows *run;
    const void *table;
    uint8_t *atoms;
    int64_t pixel, pixels;
    Stage *stage;
} Block;

#define EACH_RUN(run, operand, memory)                                                                                 \
    for (const Rows *run = (const Rows *)((memory) + (operand).runs), *end = run + (operand).count; run < end; run++)

static Block block_at(const Conversions *with, const Rows *run, int64_t pixel, uint8_t *memory, uint8_t *mapping,
                      Stage *stage) {
    const int64_t left = run->pixels - pixel;
    uint8_t *atoms = mapping + (run->offset / VECTOR_BYTES + pixel) * VECTOR_BYTES;
    return (Block){with, run, run->table == ABSENT ? NULL : memory + run->table, atoms, pixel,
                   left < BLOCK ? left : BLOCK, stage};
}

/* Returns `depth` lines of stored values, from the rows' value `first` on. They are zero past the block's pixels. */
static void *transposed(const Block *block, int64_t first, int depth, int item) {
    const int lanes = VECTOR_BYTES / item;
    const int64_t channel = block->run->offset % VECTOR_BYTES / item + first, sizes[] = {1, lanes, block->pixels};
    uint8_t *lines = (uint8_t *)block->stage->transposed;
    uint8_t *atoms = block->atoms + channel / lanes * block->run->surface_stride;
    if (block->pixels < BLOCK)
        memset(lines, 0, sizeof block->stage->transposed);
    for (int line = 0; line < channel % lanes + depth; line += lanes, atoms += block->run->surface_stride)
        move((Strided){lines + line * BLOCK * item, {0, BLOCK * item, item}}, (Strided){atoms, {0, item, VECTOR_BYTES}},
             sizes, item);
    return lines + channel % lanes * BLOCK * item;
}

/* Puts lines of float16 on the stage as floats, and raises `top` to them. Returns whether one was extreme. */
static int load_floats(const Block *block, int64_t first, int depth, Line *top) {
    Line *lines = block->stage->lines;
    const uint16_t *halves = transposed(block, first, depth, sizeof *halves);
    const int extreme = block->table ? look_up_halves((float *)lines, halves, depth * BLOCK, block->table)
                                     : block->with->from_half((float *)lines, halves, depth * BLOCK);
    for (int i = 0; i < LINE_VECTORS; i += CHAINS)
        for (int line = 0; line < depth; line++)
            for (int chain = i; chain < i + CHAINS; chain++)
                top->vectors[chain] = larger(top->vectors[chain], lines[line].vectors[chain]);
    return extreme;
}

static Line lowest_line(void) {
    Line line;
    for (int i = 0; i < LINE_VECTORS; i++)
        line.vectors[i] = splat(-INFINITY);
    return line;
}

static void store_results(const Block *block, uint8_t *results, void *values, int item) {
    const int64_t spacing = block->run->spacing, sizes[] = {1, 1, block->pixels};
    results += (block->run->first + block->pixel * spacing) * item;
    move((Strided){results, {0, 0, spacing * item}}, (Strided){values, {0, 0, item}}, sizes, item);
}

/* Each is a pixel's atoms, with the lanes outside the row masked. A table that never descends can come afterwards. */
static void largest_bytes(const Rows *run, int64_t depth, const uint8_t *table, const uint8_t *atom, uint8_t *result) {
    const Bytes lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    const int64_t lane = run->offset % VECTOR_BYTES, stride = run->surface_stride, spacing = run->spacing;
    const int64_t last = (lane + depth - 1) / VECTOR_BYTES * stride, pixels = run->pixels;
    Bytes in_first = (Bytes)(lanes >= (uint8_t)lane);
    Bytes in_last = (Bytes)(lanes <= (uint8_t)((lane + depth - 1) % VECTOR_BYTES));
    if (!last)
        in_first = in_last &= in_first;
    for (int64_t pixel = 0; pixel < pixels; pixel++, atom += VECTOR_BYTES, result += spacing) {
        Bytes top = (load_bytes(atom) ^ SIGN_BIT) & in_first;
        top = larger_bytes(top, (load_bytes(atom + last) ^ SIGN_BIT) & in_last);
        for (int64_t surface = stride; surface < last; surface += stride)
            top = larger_bytes(top, load_bytes(atom + surface) ^ SIGN_BIT);
        const uint8_t largest = largest_byte(top) ^ SIGN_BIT;
        *result = table ? table[largest] : largest;
    }
}

int run_row_maximum(const Conversions *with, const RowMaximum *task, uint8_t *memory, uint8_t *mapping) {
    const int64_t depth = task->rows.depth;
    Stage stage;
    int extreme = 0;
    EACH_RUN(run, task->rows, memory) {
        if (!task->rows.is_float) {
            const Block whole = block_at(with, run, 0, memory, mapping, &stage);
            largest_bytes(run, depth, whole.table, whole.atoms, memory + task->result + run->first);
            continue;
        }
        for (int64_t pixel = 0; pixel < run->pixels; pixel += BLOCK) {
            const Block block = block_at(with, run, pixel, memory, mapping, &stage);
            Line top = lowest_line();
            for (int64_t first = 0; first < depth; first += MOST_BINS)
                extreme |= load_floats(&block, first, depth - first < MOST_BINS ? depth - first : MOST_BINS, &top);
            store_results(&block, memory + task->result, &top, sizeof(float));
        }
    }
    return extreme;
}

/* These two leave the numerators of each row's softmax in the stage's lines. */
static void exponentials_of_bytes(const Block *block, int depth, const float *restrict exponentials) {
    uint8_t *values = transposed(block, 0, depth, 1), *below = (uint8_t *)block->stage->converted;
    if (block->table) {
        block->with->look_up(below, values, depth * BLOCK, block->table);
        values = below;
    }
    for (int i = 0; i < BLOCK; i += VECTOR_BYTES) {
        Bytes top = {0};
        for (int line = 0; line < depth; line++)
            top = larger_bytes(top, load_bytes(values + line * BLOCK + i) ^ SIGN_BIT);
        for (int line = 0; line < depth; line++) {
            const Bytes distance = (top ^ SIGN_BIT) - load_bytes(values + line * BLOCK + i);
            memcpy(below + line * BLOCK + i, &distance, sizeof distance);
        }
    }
    for (int line = 0; line < depth; line++)
        for (int i = 0; i < LINE_VECTORS; i++, below += FLOAT_LANES)
            block->stage->lines[line].vectors[i] = (Floats){exponentials[below[0]], exponentials[below[1]],
                                                            exponentials[below[2]], exponentials[below[3]]};
}

/* Rounding a distance to float16 moves its numerator by at most 1/5000 of the largest. */
static int exponentials_of_halves(const Block *block, int depth, const float *exponentials) {
    Line top = lowest_line(), *lines = block->stage->lines;
    const int extreme = load_floats(block, 0, depth, &top);
    for (int line = 0; line < depth; line++)
        for (int i = 0; i < LINE_VECTORS; i++)
            lines[line].vectors[i] = top.vectors[i] - lines[line].vectors[i];
    block->with->to_half(block->stage->converted, (float *)lines, depth * BLOCK);
    return extreme | look_up_halves((float *)lines, block->stage->converted, depth * BLOCK, exponentials);
}

INLINE Line weighted_sums(const SoftmaxSum *task, const Line *lines, int is_float, int rounds_terms) {
    Line results;
    for (int i = 0; i < LINE_VECTORS; i += CHAINS) {
        Floats factors[CHAINS] = {{0}}, sums[CHAINS] = {{0}};
        for (int line = 0; line < task->rows.depth; line++)
            for (int chain = 0; chain < CHAINS; chain++)
                factors[chain] += lines[line].vectors[i + chain];
        for (int chain = 0; chain < CHAINS; chain++)
            factors[chain] = (is_float ? 1 : PROBABILITY_STEPS) / factors[chain];
        for (int line = 0; line < task->rows.depth; line++)
            for (int chain = 0; chain < CHAINS; chain++) {
                Floats term = lines[line].vectors[i + chain] * factors[chain];
                term = (is_float ? term : nearest(smaller(term, splat(PROBABILITY_STEPS - 1)))) * task->weights[line];
                if (rounds_terms)
                    term = nearest(smaller(larger(term, splat(task->terms.low)), splat(task->terms.high)));
                sums[chain] += term;
            }
        for (int chain = 0; chain < CHAINS; chain++)
            results.vectors[i + chain] = (sums[chain] + task->bias) * task->gain;
    }
    return results;
}

static void expect_bytes(const Block *block, const SoftmaxSum *task, uint8_t *memory) {
    exponentials_of_bytes(block, task->rows.depth, (const float *)(memory + task->exponentials));
    const Line *lines = block->stage->lines;
    const Line sums = task->rounds_terms ? weighted_sums(task, lines, 0, 1) : weighted_sums(task, lines, 0, 0);
    int8_t results[BLOCK];
    for (int i = 0; i < BLOCK; i++)
        results[i] = rounded(sums.values[i], task->rounding);
    store_results(block, memory + task->result, results, 1);
}

static int expect_floats(const Block *block, const SoftmaxSum *task, uint8_t *memory) {
    const int extreme = exponentials_of_halves(block, task->rows.depth, (const float *)(memory + task->exponentials));
    Line sums = weighted_sums(task, block->stage->lines, 1, 0);
    for (int i = 0; i < BLOCK; i++)
        sums.values[i] = clamped(sums.values[i], task->rounding);
    store_results(block, memory + task->result, &sums, sizeof(float));
    return extreme;
}

int run_expectation(const Conversions *with, const SoftmaxSum *task, uint8_t *memory, uint8_t *mapping) {
    Stage stage;
    int extreme = 0;
    EACH_RUN(run, task->rows, memory)
        for (int64_t pixel = 0; pixel < run->pixels; pixel += BLOCK) {
            const Block block = block_at(with, run, pixel, memory, mapping, &stage);
            if (task->rows.is_float)
                extreme |= expect_floats(&block, task, memory);
            else
                expect_bytes(&block, task, memory);
        }
    return extreme;
}
