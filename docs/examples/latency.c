/* Times the answer to each float32 row of standard input, and the whole tick with model_prepare, up to 65,536 times.
 *
 *     cc -O2 latency.c -Irelease/current/cpu -Lrelease/current/cpu -lmodel
 *     LD_LIBRARY_PATH=release/current/cpu ./a.out < rows.f32
 */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "model.h"

enum { MOST_ANSWERS = 1 << 16 };

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static void summarize(const char *name, float *times, int count) {
    double sum = 0;
    for (int call = 0; call < count; call++) sum += times[call];
    qsort(times, count, sizeof *times, ascending);
    printf("%s: p50 %.2f us, mean %.2f us, p99 %.2f us\n", name, times[count / 2], sum / count, times[count * 99 / 100]);
}

static int fail(const char *why) {
    fprintf(stderr, "%s\n", why);
    return 1;
}

int main(void) {
    static float row[MODEL_FEATURES], out[MODEL_OUTPUTS], took[MOST_ANSWERS], tick[MOST_ANSWERS];
    model *engine;
    model_stream *stream;
    if (model_open(&engine, NULL) != MODEL_OK || !(stream = model_stream_open(engine))) return fail("cannot open");

    int answers = 0;
    while (answers < MOST_ANSWERS && fread(row, sizeof row, 1, stdin) == 1) {
        double start = microseconds();
        int64_t status = model_push(stream, row, out, 1);
        took[answers] = microseconds() - start;
        model_prepare(stream);
        tick[answers] = microseconds() - start;
        if (status != MODEL_OK && status != MODEL_FILLING) return fail("a row is not finite, or overflows the model");
        answers += status == MODEL_OK;
    }
    if (!answers) return fail("the input holds no whole window");

    long pages;
    FILE *memory = fopen("/proc/self/statm", "r");
    if (!memory || fscanf(memory, "%*d %ld", &pages) != 1) return fail("cannot read /proc/self/statm");
    printf("%d answers on %s, %.1f MB resident\n", answers, model_instruction_set(engine),
           pages * sysconf(_SC_PAGESIZE) / 1e6);
    summarize("answer", took, answers);
    summarize("whole tick", tick, answers);
    for (int64_t tier = 0; tier < model_tiers(); tier++)
        printf("%s tier: %lld\n", model_tier_name(tier), (long long)model_tier_count(engine, tier));
    return 0;
}
