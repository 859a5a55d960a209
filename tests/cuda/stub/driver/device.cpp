// What the simulated GPU says about itself, its errors, and the lookup of the driver's functions by name.
#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstring>

#include "stub.h"

namespace {

// Any report that names the device thereby says that no GPU was used.
constexpr char kDeviceName[] = "CUDA stub (simulated, not a GPU)";
constexpr int kCudaVersion = 13000;

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

// The runtime and the driver number their attributes alike.
int attribute_value(int attribute) {
    switch (attribute) {
        case cudaDevAttrComputeCapabilityMajor: return 9;
        case cudaDevAttrMultiProcessorCount: return stub::kMultiprocessors;
        case cudaDevAttrWarpSize: return 32;
        case cudaDevAttrMaxThreadsPerBlock: return 1024;
        case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
        case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
        case cudaDevAttrMaxGridDimX: return INT32_MAX;
        case cudaDevAttrMaxGridDimY:
        case cudaDevAttrMaxGridDimZ: return 65535;
        case cudaDevAttrMaxRegistersPerBlock:
        case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
        case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
        case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
        case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 228 << 10;
        case cudaDevAttrL2CacheSize: return 50 << 20;
        case cudaDevAttrClockRate: return 1'980'000;
        case cudaDevAttrMemoryClockRate: return 2'619'000;
        case cudaDevAttrGlobalMemoryBusWidth: return 5120;
        default: return 0;
    }
}

int succeed() { return 0; }

// Returns the stub's function of that name. The driver's headers add a version to the names of many.
void* find_function(const std::string& name) {
    Dl_info own_file;
    dladdr(reinterpret_cast<void*>(succeed), &own_file);
    void* library = dlopen(own_file.dli_fname, RTLD_NOW | RTLD_NOLOAD);
    for (const std::string& symbol : {name + "_v2", name}) {
        if (void* function = dlsym(library, symbol.c_str())) return function;
    }
    return reinterpret_cast<void*>(succeed);
}

template <class Value, class Given>
cudaError_t answer(Value* result, Given value) {
    *result = value;
    return cudaSuccess;
}

}  // namespace

void* stub::new_handle() {
    static std::atomic<uintptr_t> next_address{0x1000};
    return reinterpret_cast<void*>(next_address += 16);
}

cudaError_t stub::fail(cudaError_t error) { return last_error = error; }

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetLastError() {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

EXPORT const char* cudaGetErrorString(cudaError_t error) {
    if (error == cudaErrorMemoryAllocation) return "out of memory";
    if (error == cudaErrorInvalidConfiguration) return "the CUDA stub refused a kernel's grid";
    return "the CUDA stub refused a call";
}

EXPORT const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

EXPORT cudaError_t cudaGetDeviceCount(int* count) {
    const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
    const char* wanted = std::getenv("CUDA_STUB_GPUS");
    bool all_hidden = visible != nullptr && *visible == '\0';
    *count = all_hidden ? 0 : wanted != nullptr ? std::atoi(wanted) : 1;
    return all_hidden ? cudaErrorNoDevice : cudaSuccess;
}

EXPORT cudaError_t cudaSetDevice(int device) { return answer(&current_device, device); }
EXPORT cudaError_t cudaGetDevice(int* device) { return answer(device, current_device); }
EXPORT cudaError_t cudaDriverGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORT cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, kCudaVersion); }
EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) { return answer(can_access, 1); }

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
    return answer(value, attribute_value(attribute));
}

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
    *lowest = 0;
    return answer(highest, -5);
}

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
    cudaDeviceProp& gpu = *properties = {};
    std::strcpy(gpu.name, kDeviceName);
    gpu.uuid.bytes[0] = gpu.pciBusID = device + 1;
    gpu.totalGlobalMem = stub::kDeviceBytes;
    gpu.major = attribute_value(cudaDevAttrComputeCapabilityMajor);
    gpu.multiProcessorCount = stub::kMultiprocessors;
    gpu.warpSize = attribute_value(cudaDevAttrWarpSize);
    gpu.maxThreadsPerBlock = attribute_value(cudaDevAttrMaxThreadsPerBlock);
    gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = gpu.maxThreadsPerBlock;
    gpu.maxThreadsDim[2] = 64;
    gpu.maxThreadsPerMultiProcessor = attribute_value(cudaDevAttrMaxThreadsPerMultiProcessor);
    gpu.maxBlocksPerMultiProcessor = attribute_value(cudaDevAttrMaxBlocksPerMultiprocessor);
    gpu.maxGridSize[0] = attribute_value(cudaDevAttrMaxGridDimX);
    gpu.maxGridSize[1] = gpu.maxGridSize[2] = attribute_value(cudaDevAttrMaxGridDimY);
    gpu.regsPerBlock = gpu.regsPerMultiprocessor = attribute_value(cudaDevAttrMaxRegistersPerBlock);
    gpu.sharedMemPerBlock = attribute_value(cudaDevAttrMaxSharedMemoryPerBlock);
    gpu.sharedMemPerBlockOptin = attribute_value(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    gpu.sharedMemPerMultiprocessor = attribute_value(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
    gpu.l2CacheSize = attribute_value(cudaDevAttrL2CacheSize);
    gpu.memoryBusWidth = attribute_value(cudaDevAttrGlobalMemoryBusWidth);
    gpu.cooperativeLaunch = gpu.unifiedAddressing = 1;
    return cudaSuccess;
}

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                                    cudaDriverEntryPointQueryResult* status) {
    if (status != nullptr) *status = cudaDriverEntryPointSuccess;
    return answer(function, find_function(name));
}

// The driver's forms of the same questions.

EXPORT CUresult cuDeviceGet(CUdevice* device, int index) { return CUresult(answer(device, index)); }
EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return CUresult(answer(device, current_device)); }

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
    static void* only_context = stub::new_handle();
    return CUresult(answer(context, static_cast<CUcontext>(only_context)));
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
    *flags = 0;
    return CUresult(answer(is_active, device == current_device));
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    return CUresult(answer(value, attribute_value(attribute)));
}

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
    return CUresult(answer(text, cudaGetErrorString(cudaError_t(error))));
}
