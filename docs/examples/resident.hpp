// Drive a release's `resident` engine from C++20, with the CUDA driver and the release's dense tier:
// g++ -std=c++20 loop.cpp -Iresident/dense -Lresident/dense -lmodel -lcuda. See docs/mailbox.md.
#pragma once

#include <cuda.h>
#include <model.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace sparsegate {

using Word = std::atomic<std::uint64_t>;
using Clock = std::chrono::steady_clock;
constexpr std::uint64_t STOP = 0xFFFFFFFF, LAST_REQUEST = 0x7FFFFFFE;
constexpr auto TIMEOUT = std::chrono::seconds(2);

// One request. False means that the kernel has left, and must be launched again.
inline bool ask(Word* inbox, Word* outbox, std::uint64_t request, std::span<const float> in, std::span<float> out) {
    for (std::size_t i = 0; i < in.size(); ++i)
        inbox[i].store(request << 32 | std::bit_cast<std::uint32_t>(in[i]), std::memory_order_relaxed);
    const auto deadline = Clock::now() + TIMEOUT;
    for (std::size_t i = 0, spins = 1; i < out.size(); ++spins) {
        const std::uint64_t word = outbox[i].load(std::memory_order_acquire);
        if (word >> 32 == STOP) return false;
        if (word >> 32 == request) out[i++] = std::bit_cast<float>(static_cast<std::uint32_t>(word));
        else if (spins % 65536 == 0 && Clock::now() > deadline) throw std::runtime_error("the kernel gave no answer");
    }
    return true;
}

// The object "launch" in engine.json.
struct Launch {
    std::string kernel;
    unsigned parameters, blocks, threads, shared_memory, inputs, outputs, outbox_words, mail_words;
};

// The first tier alone. It checks nothing: serve through `Resident`.
class Kernel {
  public:
    Kernel(Launch launch, const void* cubin, std::span<const std::byte> weights) : launch_(std::move(launch)) {
        CUmodule module;
        check(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING));
        check(cuModuleLoadData(&module, cubin));
        check(cuModuleGetFunction(&kernel_, module, launch_.kernel.c_str()));
        check(cuFuncSetAttribute(kernel_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch_.shared_memory));
        values_.resize(launch_.parameters);
        inbox_ = pinned(launch_.inputs, values_[0]);
        outbox_ = pinned(launch_.outbox_words, values_[1]);
        check(cuMemAlloc(&values_[2], 8 * launch_.mail_words));
        check(cuMemAlloc(&values_[3], weights.size()));
        check(cuMemcpyHtoDAsync(values_[3], weights.data(), weights.size(), stream_));
        check(cuStreamSynchronize(stream_));
        values_[4] = 1 << 20;  // polls before an idle kernel leaves
    }
    Kernel(const Kernel&) = delete;
    ~Kernel() { ask_to_stop(); }

    void operator()(std::span<const float> in, std::span<float> out) {
        // If this call throws, the count stays at its end, and the next call launches afresh.
        std::uint64_t answered = answered_;
        answered_ = LAST_REQUEST;
        for (int launches = 0; answered == LAST_REQUEST || !ask(inbox_, outbox_, answered + 1, in, out); answered = 0) {
            if (++launches > 3) throw std::runtime_error("the kernel keeps leaving");
            start();
        }
        answered_ = answered + 1;
    }

  private:
    static void check(CUresult result) {
        if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
    }

    static Word* pinned(unsigned words, CUdeviceptr& on_device) {
        void* memory;
        check(cuMemHostAlloc(&memory, 8 * words, CU_MEMHOSTALLOC_DEVICEMAP));
        check(cuMemHostGetDevicePointer(&on_device, memory, 0));
        return static_cast<Word*>(memory);
    }

    void ask_to_stop() {
        for (unsigned i = 0; i < launch_.inputs; ++i) inbox_[i] = STOP << 32;
    }

    void start() {
        ask_to_stop();
        const auto deadline = Clock::now() + TIMEOUT;
        CUresult state;
        while ((state = cuStreamQuery(stream_)) == CUDA_ERROR_NOT_READY && Clock::now() < deadline) {}
        check(state);
        for (unsigned i = 0; i < launch_.inputs; ++i) inbox_[i] = 0;
        for (unsigned i = 0; i < launch_.outbox_words; ++i) outbox_[i] = 0;
        check(cuMemsetD8Async(values_[2], 0, 8 * launch_.mail_words, stream_));
        std::vector<void*> parameters;
        for (auto& value : values_) parameters.push_back(&value);
        check(cuLaunchCooperativeKernel(kernel_, launch_.blocks, 1, 1, launch_.threads, 1, 1, launch_.shared_memory,
                                        stream_, parameters.data()));
    }

    Launch launch_;
    CUstream stream_;
    CUfunction kernel_;
    Word *inbox_, *outbox_;
    std::vector<CUdeviceptr> values_;
    std::uint64_t answered_ = LAST_REQUEST;
};

// From manifest.json: the "proven_range" of "main" in "tiers", and "features_first" of "options".
struct ProvenRange {
    std::vector<float> low, high, center, inverse_scale;
    double radius;
    bool features_first;

    // Whether every row of the sample is inside. A NaN is outside.
    bool contains(std::span<const float> sample) const {
        const std::size_t features = low.size(), rows = sample.size() / features;
        for (std::size_t row = 0; row < rows; ++row) {
            double squares = 0;
            for (std::size_t i = 0; i < features; ++i) {
                const float value = sample[features_first ? i * rows + row : row * features + i];
                if (!(value >= low[i] && value <= high[i])) return false;
                const double scaled = (value - center[i]) * inverse_scale[i];
                squares += scaled * scaled;
            }
            if (!(squares <= radius * radius * features)) return false;
        }
        return true;
    }
};

// The whole engine. Use it from one thread, which has a current CUDA context. Destroy that context to free its memory.
class Resident {
  public:
    Resident(const Launch& launch, const void* cubin, std::span<const std::byte> weights, ProvenRange range)
        : kernel_(launch, cubin, weights), range_(std::move(range)), inputs_(launch.inputs), outputs_(launch.outputs) {
        for (const auto* part : {&range_.low, &range_.high, &range_.center, &range_.inverse_scale})
            if (std::ssize(*part) != model_features()) throw std::invalid_argument("the range is another model's");
        if (model_window() * model_features() != launch.inputs || model_outputs() != launch.outputs)
            throw std::invalid_argument("libmodel.so is another model's");
        model* opened;
        if (const auto status = model_open(&opened, nullptr))
            throw std::runtime_error("model_open gave status " + std::to_string(status));
        later_tiers_.reset(opened);
    }

    void operator()(std::span<const float> in, std::span<float> out) {
        if (in.size() != inputs_ || out.size() != outputs_) throw std::invalid_argument("wrong sizes");
        if (!range_.contains(in)) {
            const auto status = model_run(later_tiers_.get(), in.data(), out.data(), 1);
            if (status == MODEL_NOT_FINITE) throw std::invalid_argument("a feature is not finite");
            if (status != MODEL_OK) throw std::invalid_argument("the features overflow the model");
            return;
        }
        // A kernel that has left is sent the sample again, so the answer must not be written over it.
        kernel_(in, answer_);
        if (!std::ranges::all_of(answer_, [](float value) { return std::isfinite(value); }))
            throw std::invalid_argument("the features overflow the model");
        std::ranges::copy(answer_, out.begin());
        ++answered_;
    }

    // The samples that a tier has answered. The kernel is tier 0.
    std::int64_t tier_count(int tier) const { return tier ? model_tier_count(later_tiers_.get(), tier - 1) : answered_; }

  private:
    Kernel kernel_;
    ProvenRange range_;
    std::size_t inputs_, outputs_;
    std::vector<float> answer_ = std::vector<float>(outputs_);
    std::unique_ptr<model, decltype(&model_close)> later_tiers_{nullptr, model_close};
    std::int64_t answered_ = 0;
};

}  // namespace sparsegate
