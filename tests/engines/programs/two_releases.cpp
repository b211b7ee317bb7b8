// Holds two releases at once, and answers standard input with each from several threads.
#include <dlfcn.h>

#include <atomic>
#include <cassert>
#include <cstdio>
#include <thread>
#include <vector>

#include "model.h"

#define FIND(name) reinterpret_cast<decltype(&name)>(dlsym(library, #name))

struct Release {
    void* library;
    model* engine = nullptr;
    explicit Release(const char* path) : library(dlopen(path, RTLD_NOW | RTLD_GLOBAL)) {
        assert(library && FIND(model_open)(&engine, nullptr) == MODEL_OK);
    }
    ~Release() {
        FIND(model_close)(engine);
        dlclose(library);
    }
    std::vector<float> answer(const std::vector<float>& x, size_t count) const {
        std::vector<float> out(count * MODEL_OUTPUTS);
        assert(FIND(model_run)(engine, x.data(), out.data(), count) == MODEL_OK);
        return out;
    }
    int64_t answered() const {
        int64_t total = 0;
        for (int64_t tier = 0; tier < FIND(model_tiers)(); tier++) total += FIND(model_tier_count)(engine, tier);
        return total;
    }
};

int main(int, char** argv) {
    const size_t inputs = MODEL_WINDOW * MODEL_FEATURES;
    std::vector<float> x(1000 * inputs);
    const size_t count = std::fread(x.data(), 4 * inputs, 1000, stdin);
    const Release releases[] = {Release(argv[1]), Release(argv[2])};
    for (const Release& release : releases) {
        const std::vector<float> expected = release.answer(x, count);
        std::atomic<int64_t> calls{1};
        std::vector<std::thread> threads;
        for (int n = 0; n < 4; n++)
            threads.emplace_back([&] {
                for (int turn = 0; turn < 300; turn++, calls++) assert(release.answer(x, count) == expected);
            });
        for (std::thread& thread : threads) thread.join();
        assert(release.answered() == calls * int64_t(count));
        std::fwrite(expected.data(), 4, expected.size(), stdout);
    }
}
