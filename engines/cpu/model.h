/* The C interface of libmodel.so: one gated model, compiled by sparsegate. It needs only libc.
 *
 * Only the functions named `open` and `close` allocate or free. No call takes a lock. The library has no global state, so
 * a program can dlopen two releases at once. Pointers need no alignment, and no function can check a buffer's size.
 */
#ifndef SPARSEGATE_MODEL_H
#define SPARSEGATE_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* This release. A program that may meet another release's library asks the functions of the same names instead. */
#define MODEL_ABI $abi
#define MODEL_IDENTITY "$identity"
#define MODEL_WINDOW $window /* rows in a sample, which is laid out $layout */
#define MODEL_FEATURES $features /* floats in a row */
#define MODEL_OUTPUTS $outputs /* floats in an answer */
#define MODEL_STATE $state /* floats that a stream carries from each row to the next */
#define MODEL_FEATURE_NAMES /* in the order of a row */$feature_names

int64_t model_abi(void);
const char *model_identity(void); /* a SHA-256 of the models, their ranges, the feature names and the decision rule */
int64_t model_window(void);
int64_t model_features(void);
int64_t model_outputs(void);
int64_t model_state(void);
const char *model_feature_name(int64_t feature); /* UTF-8, or NULL past the last */

enum model_status {
    MODEL_OK = 0,
    MODEL_NOT_FINITE = 1,      /* a feature is NaN or infinite */
    MODEL_OVERFLOW = 2,        /* finite features overflowed float32, or lie outside the model's domain */
    MODEL_FILLING = 4,         /* the stream has not yet seen a whole window */
    MODEL_NO_MEMORY = 5,
    MODEL_NO_SUCH_PATH = 6,    /* this CPU or this library lacks the instruction set that was named */
    MODEL_SELF_TEST_FAILED = 7 /* the recorded samples gave other bits here than where the release was built */
};

typedef struct model model;
typedef struct model_stream model_stream;

/* Copies the weights to huge pages, and replays the recorded samples. Unless it gives MODEL_OK, *opened is NULL.
 * `instruction_set` is "avx512-vnni", "avx-vnni", "avx2" or "portable", which all give the same bits. With NULL, it is
 * the one that the environment variable SPARSEGATE_CPU_PATH names, or else the fastest that the CPU has. */
int64_t model_open(model **opened, const char *instruction_set);
const char *model_instruction_set(const model *);
void model_close(model *); /* after its last call and its last push. NULL is ignored */

/* Reads `samples` x MODEL_WINDOW x MODEL_FEATURES floats, and writes `samples` x MODEL_OUTPUTS finite ones.
 * Use `out` only after MODEL_OK. It may overlap `features`. Any number of threads may call at once.
 * MODEL_STATE more floats follow each sample and each answer: the state before the row, all 0 at first, and after it. */
int64_t model_run(model *, const float *features, float *out, int64_t samples);

/* A stream keeps the latest window, and computes only what a new row changes. It serves one thread at a time. */
model_stream *model_stream_open(model *); /* NULL if there is no memory */
void model_stream_close(model_stream *);  /* NULL is ignored */

/* Takes `count` rows of MODEL_FEATURES floats, oldest first. After MODEL_OK, `out` holds the bits that model_run gives
 * for the window that ends with the last of them. After MODEL_NOT_FINITE, none of the rows was taken.
 * A model with a state answers every row, and the stream carries the state. A row that overflows is not taken. */
int64_t model_push(model_stream *, const float *rows, float *out, int64_t count);
int64_t model_reset(model_stream *); /* forgets every row and the state, as after a gap in the data. Gives MODEL_OK */

/* For the idle time after an answer: does all the work that does not need the next row, so that the next model_push
 * answers sooner. Without it, model_push does that work too, to the same bits. Gives MODEL_OK. */
int64_t model_prepare(model_stream *);

/* The position for one answer, under the decision rule that was gated. `previous` is the position before it, which only
 * a rule with an exit threshold reads: pass 0 at the start and after a gap. NaN if the rule is a Python function,
 * or a ranking across symbols, which one answer cannot settle. */
double model_decide(const model *, const float *outputs, double previous);

/* A sample goes to the first tier whose proven range holds all its rows. The last tier takes the rest, and is slow.
 * A tier named "fast" also hands over where its own outputs are near a tie, so model_tier_of runs it, uncounted. */
int64_t model_tiers(void);
const char *model_tier_name(int64_t tier); /* NULL past the last */
int64_t model_tier_of(const model *, const float *sample);
/* The samples that it has answered, in calls and in streams. A forked child counts from 0. */
int64_t model_tier_count(const model *, int64_t tier);

#ifdef __cplusplus
}
#endif
#endif
