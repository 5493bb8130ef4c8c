/* What Python sees. cffi parses this file, so it holds declarations alone. */

#define TILE_VALUES 8192 /* a tile and its converted copy fit a Cortex-A76's 64 kB first-level cache */

/* The strides count values. */
typedef struct {
    int64_t size, host, stored;
} Axis;

/* Tiles of one shape, and what becomes of their values. */
typedef struct {
    Axis axes[3]; /* planes, rows and columns */
    int64_t tiles;
    const int64_t *starts; /* two for each tile: on the host, and stored */
    int host_is_float, stored_bytes; /* those of an int8, a float16 or a float32 */
    const float *half_table; /* if there is one, it widens each float16 */
    const uint8_t *table; /* from one side's byte to the other's. Without one, bytes are XORed with `flip` */
    uint8_t flip;
    float scale; /* with `zero`, between a host's float and a signed byte */
    int zero;
} Transfer;

typedef struct Conversions Conversions;

/* NULL if this processor lacks the instruction set. */
const Conversions *find_conversions(const char *instruction_set);

/* Both return whether a float16 was NaN, or at or past the end of its range. */
int store(const Conversions *with, const Transfer *transfers, int count, void *host, void *mapping);
int fetch(const Conversions *with, const Transfer *transfers, int count, void *host, void *mapping);

/* The tasks of a head, which pydelegate/head.py describes. An Offset counts bytes into the head's memory. */

#define MOST_BINS 32
#define ABSENT -1

typedef int64_t Offset;

typedef struct {
    float low, high;
    int zero;
} Rounding;

typedef struct {
    int64_t first, spacing, pixels, offset, surface_stride;
    Offset table; /* of 256 bytes, or of a float for each float16, or ABSENT */
} Rows;

typedef struct {
    Offset runs; /* `count` Rows, which together hold each of `size` rows once */
    int64_t count, size, depth, is_float;
} RowOperand;

enum { ADD, SUBTRACT, MULTIPLY, DIVIDE };

typedef struct {
    Offset operands[2], result;
    int64_t size;
    int combine, is_float, zeros[2];
    float scales[2];
    Rounding rounding;
} Arithmetic;

typedef struct {
    RowOperand rows; /* a table of bytes must never descend */
    Offset result;
} RowMaximum;

typedef struct {
    RowOperand rows;
    Offset exponentials, result; /* the first by how far a value is below its row's largest: a byte, or a float16 */
    float weights[MOST_BINS], bias, gain;
    Rounding rounding, terms;
    int rounds_terms;
} SoftmaxSum;

typedef struct {
    RowMaximum best_scores;
    Offset encodings, anchors, boxes, classes, scores, count;
    int64_t box_depth, most_detections;
    float score_scale, box_scale, divisors[4], least_score, most_overlap;
    int score_zero, box_zero;
} PostProcessing;

/* Each returns what `fetch` does. */
int run_arithmetic(const Conversions *with, const Arithmetic *task, uint8_t *memory, uint8_t *mapping);
int run_row_maximum(const Conversions *with, const RowMaximum *task, uint8_t *memory, uint8_t *mapping);
int run_expectation(const Conversions *with, const SoftmaxSum *task, uint8_t *memory, uint8_t *mapping);
int run_detection(const Conversions *with, const PostProcessing *task, uint8_t *memory, uint8_t *mapping);
