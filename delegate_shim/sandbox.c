/* The functions of a context that must not reach the host's interpreter. */

#include <stdarg.h>

#include "sandbox.h"

static int add_tensors(TfLiteContext *context, int count, int *first) {
    if (count < 0 || context->tensors_size + (size_t)count > ((SandboxContext *)context)->capacity)
        return kTfLiteError;
    if (first)
        *first = (int)context->tensors_size;
    while (count--)
        context->tensors[context->tensors_size++] = (TfLiteTensor){.buffer_handle = kTfLiteNullBufferHandle};
    return kTfLiteOk;
}

/* A C++ host may give its interpreter an allocator of its own, to which we could not return memory. So the host only
 * works out the size of a tensor on the heap, as it would for one in its arena, and the memory comes from malloc. */
static int resize_tensor(TfLiteContext *context, TfLiteTensor *tensor, TfLiteIntArray *dims) {
    enum { ALIGNMENT = 64 }; /* TFLite's own. Its vector code may also read that far past an end. */
    const SandboxContext *sandbox = (SandboxContext *)context;
    const TfLiteTensor before = *tensor;
    bool on_heap = before.allocation_type == kTfLiteDynamic || before.allocation_type == kTfLitePersistentRo;
    bool has_size = before.type != kTfLiteString && before.type != kTfLiteResource && before.type != kTfLiteVariant;
    if (!on_heap || !has_size)
        return sandbox->resize_in_host(context, tensor, dims);
    tensor->allocation_type = kTfLiteArenaRw;
    int status = sandbox->resize_in_host(context, tensor, dims);
    tensor->allocation_type = before.allocation_type;
    tensor->data = before.data;
    if (status != kTfLiteOk || (before.data && tensor->bytes <= before.bytes))
        return status;
    free(before.data);
    size_t room = (tensor->bytes / ALIGNMENT + 2) * ALIGNMENT;
    tensor->data = room > tensor->bytes ? aligned_alloc(ALIGNMENT, room) : NULL;
    return tensor->data ? kTfLiteOk : kTfLiteError;
}

static void keep_message(TfLiteContext *context, const char *format, ...) {
    SandboxContext *sandbox = (SandboxContext *)context;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sandbox->message, sizeof sandbox->message, format, arguments);
    va_end(arguments);
}

static void open_sandbox(SandboxContext *sandbox, TfLiteContext *host, TfLiteTensor *tensors, size_t capacity) {
    *sandbox = (SandboxContext){.context = *host, .resize_in_host = host->ResizeTensor, .capacity = capacity};
    sandbox->context.tensors = tensors;
    sandbox->context.tensors_size = 0;
    sandbox->context.ResizeTensor = resize_tensor;
    sandbox->context.AddTensors = add_tensors;
    sandbox->context.ReportError = keep_message;
}
