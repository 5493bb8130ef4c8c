/* Runs the packing loops for a test that cannot call them, as under qemu-user.

   With the argument "head", each request on stdin is four 64-bit numbers (the kind of task, and the bytes of its struct,
   the head's memory and the mapping), and then those three. The reply is the loop's result in one byte, and the memory.

   Otherwise each request on stdin is five 64-bit numbers (storing, transfers, and the bytes of the starts, the host's tensor and
   the mapping), then the transfers, a table, the starts, the tensor and the mapping. A transfer's pointers only say
   whether there is a table. The reply is the loop's result in one byte, the tensor and the mapping. */
#include <stdio.h>
#include <stdlib.h>

#include "packing.h"

static void *next(size_t bytes) {
    void *read = malloc(bytes);
    if (fread(read, 1, bytes, stdin) != bytes)
        exit(0);
    return read;
}

static void run_head_task(const Conversions *with) {
    const int64_t *sizes = next(4 * sizeof *sizes);
    void *task = next(sizes[1]), *memory = next(sizes[2]), *mapping = next(sizes[3]);
    if (sizes[0] < 2)
        putchar(sizes[0] ? run_row_maximum(with, task, memory, mapping) : run_arithmetic(with, task, memory, mapping));
    else
        putchar(sizes[0] > 2 ? run_detection(with, task, memory, mapping) : run_expectation(with, task, memory, mapping));
    fwrite(memory, 1, sizes[2], stdout);
    fflush(stdout);
}

int main(int count, char **arguments) {
    while (count > 1 && !strcmp(arguments[1], "head"))
        run_head_task(find_conversions("neon"));
    for (;;) {
        const int64_t *head = next(5 * sizeof *head);
        Transfer *transfers = next(head[1] * sizeof *transfers);
        const uint8_t *table = next(256);
        const int64_t *starts = next(head[2]);
        void *host = next(head[3]), *mapping = next(head[4]);
        for (Transfer *each = transfers; each < transfers + head[1]; starts += 2 * each++->tiles) {
            each->starts = starts;
            each->table = each->table ? table : NULL;
        }
        putchar((head[0] ? store : fetch)(find_conversions("neon"), transfers, head[1], host, mapping));
        fwrite(host, 1, head[3], stdout);
        fwrite(mapping, 1, head[4], stdout);
        fflush(stdout);
    }
}
