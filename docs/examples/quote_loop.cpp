// A quote loop on a release's library, with no Python anywhere.
//
//   cp -r release/current/cpu model
//   c++ -O2 quote_loop.cpp -Imodel -Lmodel -lmodel -Wl,-rpath,'$ORIGIN/model' -o quote_loop
//   ./quote_loop < rows.f32
//
// Standard input holds rows of features as raw float32. The position after each is printed.
#include <array>
#include <cstdio>
#include <memory>

#include "model.h"

int main() {
    model* opened;
    if (int64_t status = model_open(&opened, nullptr)) {
        std::fprintf(stderr, "model_open gave status %d\n", int(status));
        return 1;
    }
    std::unique_ptr<model, decltype(&model_close)> engine(opened, model_close);
    std::unique_ptr<model_stream, decltype(&model_stream_close)> stream(model_stream_open(opened), model_stream_close);
    if (!stream) return 1;

    std::array<float, MODEL_FEATURES> row;
    std::array<float, MODEL_OUTPUTS> out;
    double position = 0;
    while (std::fread(row.data(), sizeof row, 1, stdin) == 1) {
        int64_t status = model_push(stream.get(), row.data(), out.data(), 1);
        position = status == MODEL_OK ? model_decide(engine.get(), out.data(), position) : 0;
        if (status != MODEL_OK && status != MODEL_FILLING) model_reset(stream.get());  // a bad row counts as a gap
        std::printf("%g\n", position);
        model_prepare(stream.get());  // while it waits for the next row
    }
}
