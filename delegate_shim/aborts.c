/* Calls one of TFLite's kernels, and turns its abort() into an ordinary failure. Kernels abort on scales and values
 * that they cannot handle.
 *
 * Only the commands use this, on interpreters of their own. The delegate leaves a host's SIGABRT alone. */

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>

static _Thread_local sigjmp_buf *way_out;
static pthread_mutex_t abort_lock = PTHREAD_MUTEX_INITIALIZER;
static int guarded_calls; /* under way, on all threads */
static struct sigaction earlier_action;

static void leave_kernel(int number) {
    if (way_out)
        siglongjmp(*way_out, 1);
    sigaction(number, &earlier_action, NULL); /* this thread is not in a kernel, so its abort takes its usual course */
    raise(number);
}

static void count_guarded_call(int change) {
    pthread_mutex_lock(&abort_lock);
    if (guarded_calls == 0)
        sigaction(SIGABRT, &(struct sigaction){.sa_handler = leave_kernel}, &earlier_action);
    guarded_calls += change;
    if (guarded_calls == 0)
        sigaction(SIGABRT, &earlier_action, NULL);
    pthread_mutex_unlock(&abort_lock);
}

/* After an abort, whatever the kernel's stack frames owned is leaked. */
static int call_guarded(int (*kernel)(TfLiteContext *, TfLiteNode *), TfLiteContext *context, TfLiteNode *node) {
    sigjmp_buf here, *outer = way_out; /* a loop's kernel calls those of its body */
    volatile int status = kTfLiteError;
    count_guarded_call(1);
    if (sigsetjmp(here, 1)) {
        context->ReportError(context, "%s", "its kernel aborts on the scales or values of a node.");
    } else {
        way_out = &here;
        status = kernel(context, node);
    }
    way_out = outer;
    count_guarded_call(-1);
    return status;
}
