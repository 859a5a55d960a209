// Device memory and pinned memory. Both are ordinary host memory, and a page takes room only once it is written.
#include <sys/mman.h>

#include <cstdint>
#include <cstring>
#include <map>

#include "stub.h"

namespace {

// What the CUDA context itself takes of the device.
constexpr size_t kContextBytes = size_t{600} << 20;

struct Allocation {
    size_t bytes;
    cudaMemoryType type;
};

struct Memory {
    std::map<uintptr_t, Allocation> allocations;
    size_t device_bytes_in_use = kContextBytes;
    // Without values, nothing is copied or filled, so that a model of any size fits on a small machine.
    bool has_values = std::getenv("CUDA_STUB_VALUES") != nullptr;
};

Memory& memory() { return stub::global<Memory>(); }

void remember(void* address, size_t bytes, cudaMemoryType type) {
    memory().allocations[reinterpret_cast<uintptr_t>(address)] = {bytes, type};
}

// Returns the size of the allocation that began at `address`.
size_t forget(void* address) {
    auto entry = memory().allocations.extract(reinterpret_cast<uintptr_t>(address));
    return entry ? entry.mapped().bytes : 0;
}

cudaError_t allocate(void** address, size_t bytes, cudaMemoryType type) {
    *address = nullptr;
    if (bytes == 0) return cudaSuccess;
    void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return stub::fail(cudaErrorMemoryAllocation);
    remember(*address = mapped, bytes, type);
    return cudaSuccess;
}

size_t release(void* address) {
    size_t bytes = forget(address);
    if (bytes > 0) munmap(address, bytes);
    return bytes;
}

}  // namespace

cudaMemoryType stub::memory_type(const void* pointer) {
    auto guard = lock();
    auto address = reinterpret_cast<uintptr_t>(pointer);
    auto next = memory().allocations.upper_bound(address);
    if (next == memory().allocations.begin()) return cudaMemoryTypeUnregistered;
    const auto& [start, allocation] = *std::prev(next);
    return address < start + allocation.bytes ? allocation.type : cudaMemoryTypeUnregistered;
}

void stub::copy_values(void* target, const void* source, size_t bytes) {
    if (memory().has_values) std::memmove(target, source, bytes);
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
    *total_bytes = stub::kDeviceBytes;
    *free_bytes = stub::kDeviceBytes - memory().device_bytes_in_use;
    return cudaSuccess;
}

EXPORT cudaError_t cudaMalloc(void** address, size_t bytes) {
    auto guard = stub::lock();
    if (memory().device_bytes_in_use + bytes > stub::kDeviceBytes) return stub::fail(cudaErrorMemoryAllocation);
    memory().device_bytes_in_use += bytes;
    return allocate(address, bytes, cudaMemoryTypeDevice);
}

EXPORT cudaError_t cudaFree(void* address) {
    if (address == nullptr) return cudaSuccess;
    stub::count_host_wait("cudaFree");
    auto guard = stub::lock();
    memory().device_bytes_in_use -= release(address);
    return cudaSuccess;
}

EXPORT cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned) {
    auto guard = stub::lock();
    return allocate(address, bytes, cudaMemoryTypeHost);
}

EXPORT cudaError_t cudaFreeHost(void* address) {
    stub::count_host_wait("cudaFreeHost");
    auto guard = stub::lock();
    release(address);
    return cudaSuccess;
}

EXPORT cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned) {
    auto guard = stub::lock();
    if (bytes == 0) return stub::fail(cudaErrorInvalidValue);
    if (stub::memory_type(address) != cudaMemoryTypeUnregistered) {
        return stub::fail(cudaErrorHostMemoryAlreadyRegistered);
    }
    remember(address, bytes, cudaMemoryTypeHost);
    return cudaSuccess;
}

EXPORT cudaError_t cudaHostUnregister(void* address) {
    auto guard = stub::lock();
    return forget(address) > 0 ? cudaSuccess : stub::fail(cudaErrorHostMemoryNotRegistered);
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
    *attributes = {};
    attributes->type = stub::memory_type(address);
    attributes->devicePointer = attributes->hostPointer = const_cast<void*>(address);
    return cudaGetDevice(&attributes->device);
}

// Triton asks for the device address of each tensor that it passes to a kernel.
EXPORT CUresult cuPointerGetAttribute(void* result, CUpointer_attribute, CUdeviceptr address) {
    bool is_known = stub::memory_type(reinterpret_cast<void*>(address)) != cudaMemoryTypeUnregistered;
    *static_cast<CUdeviceptr*>(result) = address;
    return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                                   cudaStream_t stream) {
    bool from_device = stub::memory_type(source) == cudaMemoryTypeDevice;
    bool to_device = stub::memory_type(target) == cudaMemoryTypeDevice;
    if (from_device && to_device) {
        stub::count_launch("memcpy");
        stub::enqueue(stream, stub::kLaunchSeconds + 2.0 * bytes / stub::kDeviceBytesPerSecond);
    } else {
        stub::count(to_device ? "bytes to the device" : "bytes to the host", bytes);
        stub::enqueue(stream, stub::kLaunchSeconds + bytes / stub::kPcieBytesPerSecond);
    }
    stub::copy_values(target, source, bytes);
    // Without values, a loss or a norm that is read back is zero, and not what happened to lie in the host's buffer.
    constexpr size_t kLargestResult = 4096;
    if (!memory().has_values && !to_device && bytes <= kLargestResult) std::memset(target, 0, bytes);
    return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
    cudaMemcpyAsync(target, source, bytes, kind, nullptr);
    return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void* target, int value, size_t bytes, cudaStream_t stream) {
    stub::count_launch("memset");
    stub::enqueue(stream, stub::kLaunchSeconds + bytes / stub::kDeviceBytesPerSecond);
    if (memory().has_values) std::memset(target, value, bytes);
    return cudaSuccess;
}

EXPORT cudaError_t cudaMemset(void* target, int value, size_t bytes) {
    return cudaMemsetAsync(target, value, bytes, nullptr);
}
