// What the parts of the CUDA stub share. tests/cuda/README.md explains the stub as a whole.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdlib>
#include <mutex>
#include <string>

// Marks a function that takes the place of one in NVIDIA's libraries, or that Python calls.
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace stub {

// The sizes and speeds of the simulated GPU. They are those of an H100 with 80 GB.
constexpr size_t kDeviceBytes = size_t{81559} << 20;
constexpr int kMultiprocessors = 132;
constexpr double kMatmulFlopsPerSecond = 643e12;
constexpr double kDeviceBytesPerSecond = 2.5e12;
constexpr double kPcieBytesPerSecond = 48e9;
constexpr double kNvlinkBytesPerSecond = 337e9;
constexpr double kLaunchSeconds = 2e-6;

// Returns the one instance of `State`. It is never destroyed, because PyTorch calls CUDA while the process exits, and
// it is made on first use, because PyTorch also calls CUDA before this library's initializers have run.
template <class State>
State& global() {
    static State* state = new State;
    return *state;
}

// Guards all of the stub's state for as long as the result lives.
inline std::unique_lock<std::recursive_mutex> lock() {
    return std::unique_lock(global<std::recursive_mutex>());
}

// Gives a stream, an event or a library's handle an address that nothing else has.
void* new_handle();

// Remembers an error for cudaGetLastError, and returns it.
cudaError_t fail(cudaError_t error);

// counters.cpp
void count(const std::string& what, long amount = 1);
void count_launch(const std::string& kernel);
void count_host_wait(const char* call);

// clock.cpp
void enqueue(void* stream, double seconds);
void wait_for_stream(void* stream);

// memory.cpp
cudaMemoryType memory_type(const void* address);
void copy_values(void* target, const void* source, size_t bytes);

}  // namespace stub
