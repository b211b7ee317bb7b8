/* Reads rows of float32 features from standard input, and writes float32 outputs for each whole window.
 *
 *     cc example.c -L. -lmodel
 *     LD_LIBRARY_PATH=. ./a.out < rows.f32 > outputs.f32
 *
 * With -Wl,-rpath,'$ORIGIN' added to the first line, the program finds the library beside itself.
 */
#include <stdio.h>
#include <string.h>

#include "model.h"

static int fail(const char *what, long long number) {
    fprintf(stderr, "%s %lld\n", what, number);
    return 1;
}

static int serve(model *engine, model_stream *stream) {
    static float row[MODEL_FEATURES], out[MODEL_OUTPUTS];
    double position = 0;
    size_t bytes;
    for (long long number = 0; (bytes = fread(row, 1, sizeof row, stdin)) > 0; number++) {
        if (bytes < sizeof row) return fail("the input ends inside row", number);
        int64_t status = model_push(stream, row, out, 1);
        if (status == MODEL_FILLING) continue;
        if (status == MODEL_NOT_FINITE) return fail("a feature is NaN or infinite in row", number);
        if (status != MODEL_OK) return fail("the model overflows at row", number);
        position = model_decide(engine, out, position); /* a quote loop trades on this */
        if (fwrite(out, sizeof out, 1, stdout) != 1 || fflush(stdout) != 0) return fail("cannot write row", number);
        model_prepare(stream); /* while it waits for the next row */
    }
    if (ferror(stdin)) return fail("cannot read the input: error", ferror(stdin));
    for (int64_t tier = 0; tier < model_tiers(); tier++)
        fprintf(stderr, "%s tier: %lld\n", model_tier_name(tier), (long long)model_tier_count(engine, tier));
    return 0;
}

int main(void) {
    if (strcmp(model_identity(), MODEL_IDENTITY) != 0) {
        fprintf(stderr, "libmodel.so is not the release that this program was built for\n");
        return 1;
    }
    model *engine;
    int64_t status = model_open(&engine, NULL);
    if (status != MODEL_OK) return fail("model_open gave status", status);
    model_stream *stream = model_stream_open(engine);
    int failed = stream ? serve(engine, stream) : fail("model_stream_open gave status", MODEL_NO_MEMORY);
    model_stream_close(stream);
    model_close(engine);
    return failed;
}
