// Streams and events, on a simulated clock.
//
// The host's time is the CPU time that this process has used, plus the time that it would have waited for the GPU.
// Each stream runs its work in order, beginning when the host has queued it. Until the clock is started, all work is
// done at once.
#include <algorithm>
#include <ctime>
#include <deque>
#include <unordered_map>

#include "stub.h"

namespace {

// The driver blocks the host when a stream has this many launches waiting.
constexpr size_t kLongestQueue = 1024;

struct Stream {
    double finish_time = 0;
    double busy_seconds = 0;
    std::deque<double> queued_finish_times;
};

struct Clock {
    double host_seconds_per_cpu_second = 0;  // Zero until the clock is started.
    double seconds_waited = 0;
    std::unordered_map<void*, Stream> streams;
    std::unordered_map<void*, double> event_times;

    bool running() const { return host_seconds_per_cpu_second > 0; }

    double now() const {
        timespec cpu;
        clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &cpu);
        return (cpu.tv_sec + cpu.tv_nsec * 1e-9) * host_seconds_per_cpu_second + seconds_waited;
    }

    void wait_until(double time) {
        if (running()) seconds_waited += std::max(0.0, time - now());
    }
};

Clock& simulated() { return stub::global<Clock>(); }

template <class Handle>
cudaError_t create(Handle* handle) {
    *handle = static_cast<Handle>(stub::new_handle());
    return cudaSuccess;
}

}  // namespace

void stub::enqueue(void* handle, double seconds) {
    if (!simulated().running()) return;
    auto guard = lock();
    Stream& stream = simulated().streams[handle];
    stream.finish_time = std::max(stream.finish_time, simulated().now()) + seconds;
    stream.busy_seconds += seconds;
    stream.queued_finish_times.push_back(stream.finish_time);
    if (stream.queued_finish_times.size() > kLongestQueue) {
        simulated().wait_until(stream.queued_finish_times.front());
        stream.queued_finish_times.pop_front();
    }
}

void stub::wait_for_stream(void* stream) {
    auto guard = lock();
    simulated().wait_until(simulated().streams[stream].finish_time);
}

// For Python. PyTorch computes on the default stream, whose handle is null.

EXPORT void stub_start_clock(double host_seconds_per_cpu_second) {
    simulated().host_seconds_per_cpu_second = host_seconds_per_cpu_second;
}

EXPORT double stub_now() { return simulated().now(); }

EXPORT void stub_add_compute_seconds(double seconds) { stub::enqueue(nullptr, seconds); }

EXPORT void stub_add_host_seconds(double seconds) { simulated().wait_until(simulated().now() + seconds); }

EXPORT double stub_compute_seconds() {
    auto guard = stub::lock();
    return simulated().streams[nullptr].busy_seconds;
}

// Streams.

EXPORT cudaError_t cudaStreamCreate(cudaStream_t* stream) { return create(stream); }
EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    stub::count_host_wait("cudaStreamSynchronize");
    stub::wait_for_stream(stream);
    return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
    stub::count_host_wait("cudaDeviceSynchronize");
    auto guard = stub::lock();
    for (const auto& [handle, stream] : simulated().streams) simulated().wait_until(stream.finish_time);
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    auto guard = stub::lock();
    Stream& stream = simulated().streams[handle];
    stream.finish_time = std::max(stream.finish_time, simulated().event_times[event]);
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                            cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
    return cudaStreamIsCapturing(stream, status);
}

// Events.

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return create(event); }
EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    auto guard = stub::lock();
    simulated().event_times[event] = simulated().streams[stream].finish_time;
    return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
    auto guard = stub::lock();
    return simulated().event_times[event] <= simulated().now() ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    stub::count_host_wait("cudaEventSynchronize");
    auto guard = stub::lock();
    simulated().wait_until(simulated().event_times[event]);
    return cudaSuccess;
}

// Triton's autotuner divides by this time, so it must not be zero.
EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 1;
    return cudaSuccess;
}
