/* A head's arithmetic on two arrays, value by value. */
#include "vectors.h"

INLINE float combined(float first, float second, int combine) {
    if (combine == ADD || combine == SUBTRACT)
        return combine == ADD ? first + second : first - second;
    return combine == MULTIPLY ? first * second : first / second;
}

INLINE void on_floats(const Arithmetic task, float *restrict result, const float *first, const float *second,
                      int combine) {
    for (int64_t i = 0; i < task.size; i++) {
        const float value = combined(first[i], second[i], combine);
        const float raised = value < task.rounding.low ? task.rounding.low : value; /* NaN stays, as in TFLite */
        result[i] = raised > task.rounding.high ? task.rounding.high : raised;
    }
}

INLINE void on_bytes(const Arithmetic task, int8_t *restrict result, const int8_t *first, const int8_t *second,
                     int combine) {
    const int8_t first_zero = task.zeros[0], second_zero = task.zeros[1];
    for (int64_t i = 0; i < task.size; i++) {
        const int16_t one = first[i] - first_zero, other = second[i] - second_zero;
        result[i] = rounded(combined(one * task.scales[0], other * task.scales[1], combine), task.rounding);
    }
}

INLINE void apply(const Arithmetic *task, uint8_t *memory, int combine) {
    void *result = memory + task->result, *first = memory + task->operands[0], *second = memory + task->operands[1];
    if (task->is_float)
        on_floats(*task, result, first, second, combine);
    else
        on_bytes(*task, result, first, second, combine);
}

int run_arithmetic(const Conversions *with, const Arithmetic *task, uint8_t *memory, uint8_t *mapping) {
    (void)with, (void)mapping;
    if (task->combine == ADD) /* so that each gets a loop of its own */
        apply(task, memory, ADD);
    else if (task->combine == SUBTRACT)
        apply(task, memory, SUBTRACT);
    else if (task->combine == MULTIPLY)
        apply(task, memory, MULTIPLY);
    else
        apply(task, memory, DIVIDE);
    return 0;
}
