/* TFLite's detection post-processing, on 8-bit scores.

   TFLite dequantises every score, decodes every box, and sorts them all. Here the anchors are visited in that same order,
   by descending score and then by index, and only until enough have been kept. Each box is decoded when it is met, with
   TFLite's choice of float or double for each operation. */
#include "vectors.h"

#define BYTE_VALUES 256

enum { Y, X };

typedef struct {
    float low[2], high[2];
} Box;

static Box decoded(const PostProcessing *task, const uint8_t *memory, int64_t index) {
    const int8_t *encoding = (const int8_t *)memory + task->encodings + index * task->box_depth;
    const float *anchor = (const float *)(memory + task->anchors) + index * 4;
    Box box;
    for (int axis = Y; axis <= X; axis++) {
        const float shift = (encoding[axis] - task->box_zero) * task->box_scale;
        const float growth = (encoding[2 + axis] - task->box_zero) * task->box_scale;
        const float centre = (double)shift / task->divisors[axis] * anchor[2 + axis] + anchor[axis];
        const float reach = 0.5 * exp((double)growth / task->divisors[2 + axis]) * anchor[2 + axis];
        box.low[axis] = centre - reach;
        box.high[axis] = centre + reach;
    }
    return box;
}

static float area(const Box *box) { return (box->high[Y] - box->low[Y]) * (box->high[X] - box->low[X]); }

static float shared_length(const Box *kept, const Box *box, int axis) {
    const float low = kept->low[axis] < box->low[axis] ? box->low[axis] : kept->low[axis];
    const float high = box->high[axis] < kept->high[axis] ? box->high[axis] : kept->high[axis];
    return high - low < 0 ? 0 : high - low;
}

static int is_suppressed(const Box *box, const Box *kept, int64_t count, float most_overlap) {
    for (const Box *other = kept; other < kept + count && area(box) > 0; other++) {
        const float shared = shared_length(other, box, Y) * shared_length(other, box, X);
        if (area(other) > 0 && shared / (area(other) + area(box) - shared) > most_overlap)
            return 1;
    }
    return 0;
}

static const Rows *run_of(const RowOperand *rows, const uint8_t *memory, int64_t row) {
    const Rows *run = (const Rows *)(memory + rows->runs);
    while (row < run->first || (row - run->first) % run->spacing || (row - run->first) / run->spacing >= run->pixels)
        run++;
    return run;
}

/* A table may give the best score to several stored values, so it comes first here. */
static int64_t first_class_with(uint8_t score, const RowOperand *rows, int64_t row, const uint8_t *memory,
                                const uint8_t *mapping) {
    const Rows *run = run_of(rows, memory, row);
    const int64_t lane = run->offset % VECTOR_BYTES;
    const uint8_t *atom = mapping + run->offset - lane + (row - run->first) / run->spacing * VECTOR_BYTES;
    int64_t channel = lane;
    for (; channel < lane + rows->depth - 1; channel++) {
        const uint8_t stored = atom[channel / VECTOR_BYTES * run->surface_stride + channel % VECTOR_BYTES];
        if ((run->table == ABSENT ? stored : memory[run->table + stored]) == score)
            break;
    }
    return channel - lane;
}

int run_detection(const Conversions *with, const PostProcessing *task, uint8_t *memory, uint8_t *mapping) {
    const RowOperand *rows = &task->best_scores.rows;
    const uint8_t *best = memory + task->best_scores.result, *end = best + rows->size;
    run_row_maximum(with, &task->best_scores, memory, mapping);
    uint8_t occurs[BYTE_VALUES] = {0};
    for (const uint8_t *each = best; each < end; each++)
        occurs[*each] = 1;

    /* TFLite leaves whatever was there in the places after the last detection. */
    const int64_t most = task->most_detections;
    Box *boxes = memset(memory + task->boxes, 0, most * sizeof *boxes);
    float *classes = memset(memory + task->classes, 0, most * sizeof *classes);
    float *scores = memset(memory + task->scores, 0, most * sizeof *scores);
    int64_t count = 0;
    for (int stored = INT8_MAX; stored >= INT8_MIN; stored--) {
        const float score = (stored - task->score_zero) * task->score_scale;
        const uint8_t byte = stored;
        if (!(occurs[byte] && score >= task->least_score))
            continue;
        for (const uint8_t *next = best; count < most && (next = memchr(next, byte, end - next)); next++) {
            const Box box = decoded(task, memory, next - best);
            if (is_suppressed(&box, boxes, count, task->most_overlap))
                continue;
            boxes[count] = box;
            classes[count] = first_class_with(byte, rows, next - best, memory, mapping);
            scores[count++] = score;
        }
    }
    *(float *)(memory + task->count) = count;
    return 0;
}
