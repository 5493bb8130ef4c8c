/* A context with tensors of its own, in which TFLite's kernels can change nothing of the host's.
 * cffi parses this file too. */
typedef struct {
    TfLiteContext context;
    int (*resize_in_host)(TfLiteContext *context, TfLiteTensor *tensor, TfLiteIntArray *dims);
    size_t capacity; /* kernels keep pointers into the tensors while they add more, so the array never moves */
    char message[1024]; /* the last that a kernel reported */
} SandboxContext;
