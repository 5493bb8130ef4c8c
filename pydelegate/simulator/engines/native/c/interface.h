/* What Python hands to the kernels. cffi reads this file as it is, so it has no preprocessor lines.
 *
 * The kernels check nothing: Python has proved that every cube lies in a buffer, and has sized the scratch memory.
 * All strides and offsets are bytes. */

enum { ATOM = 16, MAX_TILE_PIXELS = 1024, MAX_THREADS = 64, CHUNK_INTERVALS = 64 };

typedef enum { INT8, INT32, FLOAT16, BFLOAT16, FLOAT32 } Element;

typedef struct {
    int8_t *base;
    const int64_t *surfaces; /* from base */
    int64_t line_stride, pixel_stride;
    int32_t count, height, width;
    Element element; /* where the kind leaves that open */
} Cube;

typedef enum { NO_OPERAND, MAX, MIN, ADD, SUBTRACT, MULTIPLY, DIVIDE } Combine;

/* Post-processing in float32, for the tasks where scaling.py has proved it exact. */
typedef struct {
    const float *scales, *biases; /* for each channel: y = fma(sum, scale, rounder) - bias */
    float rounder;
    float bn_multiplier, bn_addend; /* before an operand or a table */
    float low, high;                /* before an operand or a table */
    int32_t operand_offset;
    float operand_scale, operand_rounder;
    float out_scale;
    int32_t out_offset;
    int8_t out_low, out_high;
    int32_t first_index, last_index; /* of the look-up table */
} Scaling;

/* (x + before) * multiplier + after, for each channel. A unit is 2^-shift. */
typedef struct {
    const double *before, *multipliers, *after;
    double unit, negative_unit, low, high;
    int32_t prelu;
} Stage;

/* Post-processing in float64, which holds every product of the DPU exactly. */
typedef struct {
    double truncation_unit;
    int32_t stage_count;
    Stage stages[2];
    const int32_t *table; /* the negative half's entries and then the positive half's, or NULL */
    double slope_below, slope_above;
    double operand_offset, operand_scale; /* with no operand cube, its bytes count as zero */
    double low, out_scale, out_offset;
} Stages;

typedef enum { SCALE_ONCE, SCALE_TWICE, SCALE_AND_COMBINE, SCALE_AND_LOOK_UP, SCALE_AND_INTERPOLATE, RUN_STAGES } Finish;

/* One value for all channels, or one for each, in blocks as the NPU fetches them. */
typedef struct {
    float value;
    int8_t *base; /* or NULL */
    int64_t block_stride;
    int32_t blocks;
    Element element;
} FloatOperand;

/* SCALE is x * multiplier + addend, rounded twice. EXTRAPOLATE is INTERPOLATE for any slopes and offset. */
typedef enum { SCALE, PRELU, CLAMP, INTERPOLATE, EXTRAPOLATE, COMBINE } PassKind;

typedef struct {
    PassKind kind;
    FloatOperand multiplier, addend;
    float low, high;
} Pass;

/* The result is max(entry, low) + offset. */
typedef struct {
    const int32_t *pairs;
    double slope_below, slope_above, low, offset;
} FloatTable;

/* What only the float kernels need. */
typedef struct {
    float pad;          /* outside the input; also what a window's sum or extreme starts from */
    int32_t live_steps; /* dense: the steps after these have no weights but zeros */
    int32_t pass_count;
    Pass passes[8];
    Pass last; /* its addend and then its clamp go with the store */
    FloatTable table;
    int32_t minus_exp;
} FloatWork;

/* The part of the padded input that one tile reads, which is copied into scratch memory. */
typedef struct {
    int32_t stride[2], padding[2], upsampling[2]; /* rows and columns */
    int32_t receptive_field[2];                   /* input pixels under one output pixel */
    int32_t pixel_bytes;                          /* in the input */
    int32_t surfaces;
    int64_t pixel_stride, line_stride, surface_stride; /* in scratch memory */
    int8_t flip;             /* XORed into every byte */
    int8_t pads[2][16];      /* for surfaces 0 and 1 of every 4, and for 2 and 3; already flipped */
    const int8_t *converter; /* 256 values for each channel of a packed image, or NULL */
} Window;

/* Neighbouring columns of a window, interleaved so that one dot product covers them. */
typedef struct {
    int32_t offset;     /* in the window */
    int32_t extra_rows; /* beyond the tile's */
} Plane;

typedef struct {
    int32_t offset; /* of its plane */
    int32_t row;
} Tap;

typedef enum {
    DENSE, MATRIX_DENSE, DEPTHWISE, MAX_POOL, MIN_POOL, FETCH, REPACK_BYTES,
    LOOK_UP, LOOK_UP_HALVES, COPY, FILL, FILL_LANES,
    FLOAT_DENSE, FLOAT_REDUCTION, FLOAT_DEPTHWISE, FLOAT_MAX_POOL, FLOAT_MIN_POOL, FLOAT_FETCH, REPACK_FLOATS,
    STREAM, TRANSPOSE_BYTES, TRANSPOSE_16_BITS, EXTRACT_BYTES, EXTRACT_16_BITS, CHANNEL_MAXIMA
} Kind;

/* One task, cut into items: tiles of output pixels, times groups of output surfaces. For the float kernels, a vector's
 * worth of channels counts as a surface. */
typedef struct {
    Kind kind;
    Finish finish;
    Combine combine;
    Cube input, operand, output;
    int32_t surfaces, group_surfaces, tile_rows, tile_columns;
    int32_t item_atoms; /* not 0 for the kinds from STREAM on, which have no tiles */
    Window window;
    int64_t scratch_bytes;

    /* A step is one dot product of four bytes, and has 64 bytes of weights for each output surface. In floats it is
     * one product, and has a vector of them. */
    int32_t step_count;
    int8_t *weights;
    int32_t *starts; /* each channel's sum starts here */

    Cube stored_weights;          /* in the NPU's layout: float depthwise weights, or those to repack */
    const int32_t *weight_places; /* repacking */
    const int32_t *fixed_starts;  /* repacking: the part of `starts` that does not depend on the weights */
    int32_t addend_limit;         /* repacking: `operand` has addends, which are clamped to this size */

    const int32_t *steps;          /* dense, and all floats: where in the window each step reads */
    const int32_t *weight_offsets; /* dense: times the sum of the features, or NULL */
    const int32_t *step_masks;     /* dense: weights of 0 and 1 that give that sum */

    const Tap *taps; /* depthwise: one for each step */
    const Plane *planes;
    int32_t plane_count, column_dilation;
    int32_t sharing; /* output columns for each entry of a plane; a step has weights for each */
    int64_t planes_offset, plane_stride; /* MATRIX_DENSE gathers its features at the same offset */

    /* LOOK_UP, and FLOAT_FETCH of INT8: by unsigned byte. LOOK_UP_HALVES: by unsigned 16 bits. FILL: one byte.
     * FILL_LANES: an atom, and a mask of the bytes that the first surface keeps.
     * SCALE_AND_LOOK_UP: three bytes, so that each entry ends a word, and then from first_index.
     * SCALE_AND_INTERPOLATE: 16-bit numbers; for each chunk of intervals, their starts and then twice their rises. */
    const int8_t *table;
    Scaling scaling;
    Stages stages;
    FloatWork floats;
} Operation;

typedef struct Kernels Kernels;
typedef struct Pool Pool;

/* NULL unless this processor has the instruction set. */
const Kernels *find_kernels(const char *instruction_set);

/* NULL when out of memory. Threads start with the first run. */
Pool *pool_create(const Kernels *kernels, int threads);
void pool_destroy(Pool *pool);

/* Runs the operations in order. Returns 0, having run nothing, when out of memory. */
int pool_run(Pool *pool, const Operation *operations, int count);
