/* The part of TFLite's C interface that the delegate touches, from release 2.14 on.
 *
 * TFLite only ever appends to these structs, so each lists its leading members alone. TfLiteTensor is the exception:
 * it is an array element, and its size counts. cffi parses this file too, so it has no preprocessor lines. */

typedef enum { kTfLiteOk = 0, kTfLiteError = 1 } TfLiteStatus;

enum {
    kTfLiteMmapRo = 1,
    kTfLiteArenaRw = 2,
    kTfLiteArenaRwPersistent = 3,
    kTfLiteDynamic = 4,
    kTfLitePersistentRo = 5
};
enum { kTfLiteString = 5, kTfLiteResource = 14, kTfLiteVariant = 15 };
enum { kTfLiteNullBufferHandle = -1 };
enum { kTfLiteAffineQuantization = 1, kTfLiteBlockwiseQuantization = 2 };
enum { kTfLiteDimDense = 0 };
enum { kTfLiteCpuBackendContext = 3 };
enum { kTfLiteDelegateFlagsAllowDynamicTensors = 1 };

typedef struct TfLiteContext TfLiteContext;
typedef struct TfLiteDelegate TfLiteDelegate;

typedef struct {
    int size;
    int data[];
} TfLiteIntArray;

typedef struct {
    int size;
    float data[];
} TfLiteFloatArray;

typedef struct {
    TfLiteFloatArray *scale;
    TfLiteIntArray *zero_point;
    int32_t quantized_dimension;
} TfLiteAffineQuantization;

typedef struct {
    int32_t scale; /* this and the next are indices of tensors */
    int32_t zero_point;
    int32_t blocksize;
} TfLiteBlockwiseQuantization;

typedef struct {
    int format;
    int dense_size;
    TfLiteIntArray *array_segments;
    TfLiteIntArray *array_indices;
} TfLiteDimensionMetadata;

typedef struct {
    TfLiteIntArray *traversal_order;
    TfLiteIntArray *block_map;
    TfLiteDimensionMetadata *dim_metadata;
    int dim_metadata_size;
} TfLiteSparsity;

typedef struct {
    const char *name;
    int32_t subgraph_index;
} TfLiteStablehloCompositeParams;

typedef struct {
    int type;
    char *data;
    TfLiteIntArray *dims;
    float scale;
    int32_t zero_point;
    int allocation_type;
    size_t bytes;
    const void *allocation;
    const char *name;
    TfLiteDelegate *delegate;
    int buffer_handle;
    bool data_is_stale;
    bool is_variable;
    int quantization_type;
    TfLiteAffineQuantization *quantization; /* or another struct, as the type above says */
    TfLiteSparsity *sparsity;
    TfLiteIntArray *dims_signature;
} TfLiteTensor;

typedef struct {
    TfLiteIntArray *inputs;
    TfLiteIntArray *outputs;
    TfLiteIntArray *intermediates;
    TfLiteIntArray *temporaries;
    void *user_data;
    void *builtin_data;
    const void *custom_initial_data;
    int custom_initial_data_size;
    TfLiteDelegate *delegate;
    bool might_have_side_effect;
} TfLiteNode;

typedef struct {
    void *(*init)(TfLiteContext *context, const char *buffer, size_t length);
    void (*free)(TfLiteContext *context, void *user_data);
    int (*prepare)(TfLiteContext *context, TfLiteNode *node);
    int (*invoke)(TfLiteContext *context, TfLiteNode *node);
    void *profiling_string;
    int32_t builtin_code;
    const char *custom_name;
    int version;
} TfLiteRegistration;

/* A registration is passed by value and grows from release to release, so ours has a zeroed tail. */
typedef struct {
    TfLiteRegistration known;
    void *later_members[16];
} PaddedRegistration;

typedef struct {
    TfLiteDelegate *delegate;
    TfLiteIntArray *nodes_to_replace;
    TfLiteIntArray *input_tensors;
    TfLiteIntArray *output_tensors;
} TfLiteDelegateParams;

struct TfLiteContext {
    size_t tensors_size;
    int (*GetExecutionPlan)(TfLiteContext *context, TfLiteIntArray **plan);
    TfLiteTensor *tensors;
    void *impl;
    int (*ResizeTensor)(TfLiteContext *context, TfLiteTensor *tensor, TfLiteIntArray *dims);
    void (*ReportError)(TfLiteContext *context, const char *format, ...);
    int (*AddTensors)(TfLiteContext *context, int count, int *first);
    int (*GetNodeAndRegistration)(TfLiteContext *context, int index, TfLiteNode **node,
                                  TfLiteRegistration **registration);
    int (*ReplaceNodeSubsetsWithDelegateKernels)(TfLiteContext *context, PaddedRegistration registration,
                                                 const TfLiteIntArray *nodes, TfLiteDelegate *delegate);
    int recommended_num_threads;
    void *(*GetExternalContext)(TfLiteContext *context, int type);
    void *SetExternalContext;
    bool allow_fp32_relax_to_fp16;
    void *profiler;
    void *microcontroller_functions[5];
    int (*PreviewDelegatePartitioning)(TfLiteContext *context, const TfLiteIntArray *nodes,
                                       TfLiteDelegateParams **partitions, int *count);
    void *tensor_functions[2];
    int (*GetModelMetadata)(const TfLiteContext *context, const char *name, const char **data, size_t *bytes);
    int (*AcquireSubgraphContext)(TfLiteContext *context, int index, TfLiteContext **acquired);
    int (*ReleaseSubgraphContext)(TfLiteContext *context, int index);
    void *later_members[11]; /* a sandbox copies these too; in TFLite, a context lies inside a far larger object */
};

struct TfLiteDelegate {
    void *data;
    int (*Prepare)(TfLiteContext *context, TfLiteDelegate *delegate);
    void *buffer_handle_functions[3];
    int64_t flags;
    void *later_members[8];
};
