/* Answers the samples on standard input in every way that model.h has, with each buffer against a guard page.
 * All the ways must agree to the bit. It writes the outputs, then each sample's tier, and then its position. */
#define _DEFAULT_SOURCE
#include <assert.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

enum { INPUTS = MODEL_WINDOW * MODEL_FEATURES, MOST = 400 };
static float samples[MOST * INPUTS], expected[MOST * MODEL_OUTPUTS];

static float *guarded(size_t floats, int at_end, const float *content) {
    size_t page = sysconf(_SC_PAGESIZE), size = (4 * floats + page - 1) / page * page;
    char *start = mmap(NULL, size + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(start != MAP_FAILED && mprotect(start + page, size, PROT_READ | PROT_WRITE) == 0);
    float *buffer = (float *)(start + page + (at_end ? size - 4 * floats : 0));
    return content ? memcpy(buffer, content, 4 * floats) : buffer;
}

static void check(const float *out, size_t first, size_t count) {
    assert(memcmp(out, expected + first * MODEL_OUTPUTS, 4 * count * MODEL_OUTPUTS) == 0);
}

static void overlapping(model *engine, size_t count) {
    size_t in = count * INPUTS, out = count * MODEL_OUTPUTS;
    float *x = (float *)malloc(4 * (in + 2 * out)) + out;
    for (long lead = -(long)out; lead <= (long)in; lead += 1 + (in + out) / 24) {
        memcpy(x, samples, 4 * in);
        assert(model_run(engine, x, x + lead, count) == MODEL_OK);
        check(x + lead, 0, count);
    }
    free(x - out);
}

int main(int argc, char **argv) {
    int features_first = argc > 1 && strcmp(argv[1], "features first") == 0;
    size_t count = fread(samples, 4 * INPUTS, MOST, stdin);
    const char *names[] = {MODEL_FEATURE_NAMES NULL};
    for (int feature = 0; names[feature]; feature++) assert(strcmp(names[feature], model_feature_name(feature)) == 0);
    assert(!model_feature_name(MODEL_FEATURES) && !model_feature_name(-1) && !model_tier_name(model_tiers()));
    assert(model_abi() == MODEL_ABI && strcmp(model_identity(), MODEL_IDENTITY) == 0);
    assert(model_window() == MODEL_WINDOW && model_features() == MODEL_FEATURES && model_outputs() == MODEL_OUTPUTS);

    model *engine;
    assert(model_open(&engine, "avx1024") == MODEL_NO_SUCH_PATH && !engine);
    assert(model_open(&engine, NULL) == MODEL_OK);
    assert(model_run(engine, samples, expected, count) == MODEL_OK);
    fwrite(expected, 4 * MODEL_OUTPUTS, count, stdout);
    int64_t counts[8] = {0};
    for (size_t n = 0; n < count; n++) {
        int64_t tier = model_tier_of(engine, guarded(INPUTS, 1, samples + n * INPUTS));
        counts[tier]++;
        fwrite(&tier, 8, 1, stdout);
    }
    for (int64_t tier = 0; tier < 8; tier++) assert(model_tier_count(engine, tier) == counts[tier]);
    double position = 0;
    for (size_t n = 0; n < count; n++) {
        position = model_decide(engine, guarded(MODEL_OUTPUTS, 1, expected + n * MODEL_OUTPUTS), position);
        fwrite(&position, 8, 1, stdout);
    }

    model_stream *stream = model_stream_open(engine);
    for (int at_end = 0; at_end < 2; at_end++) {
        for (size_t some = 1; some <= count; some += 1 + some / 2) {
            float *out = guarded(some * MODEL_OUTPUTS, at_end, NULL);
            assert(model_run(engine, guarded(some * INPUTS, at_end, samples), out, some) == MODEL_OK);
            check(out, 0, some);
        }
        float *row = guarded(MODEL_FEATURES, at_end, NULL), *out = guarded(MODEL_OUTPUTS, at_end, NULL);
        for (size_t n = at_end; n < count; n += 7) {
            assert(model_reset(stream) == MODEL_OK);
            for (int time = 0; time < MODEL_WINDOW; time++) {
                row[0] = NAN;
                assert(model_push(stream, row, out, 1) == MODEL_NOT_FINITE);
                for (int f = 0; f < MODEL_FEATURES; f++)
                    row[f] = samples[n * INPUTS + (features_first ? f * MODEL_WINDOW + time : time * MODEL_FEATURES + f)];
                assert(model_push(stream, row, out, 1) == (time + 1 < MODEL_WINDOW ? MODEL_FILLING : MODEL_OK));
                if (time % 2) assert(model_prepare(stream) == MODEL_OK);
            }
            check(out, n, 1);
        }
    }
    overlapping(engine, 1);
    overlapping(engine, 9);
    assert(model_run(engine, NULL, NULL, 0) == MODEL_OK && model_run(engine, NULL, NULL, -1) == MODEL_OK);
    samples[count * INPUTS - 1] = INFINITY;
    assert(model_run(engine, samples, expected, count) == MODEL_NOT_FINITE);
    model_stream_close(stream);
    model_close(engine);
    model_stream_close(NULL);
    model_close(NULL);
}
