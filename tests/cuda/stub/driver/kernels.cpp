// Kernel launches, from PyTorch's compiled code and from Triton. A kernel is checked and counted, but never run.
#include <cstdint>
#include <unordered_map>

#include "stub.h"

namespace {

// The clock assumes that a kernel is limited by memory, and that each of its threads moves this many bytes.
constexpr double kBytesPerThread = 36;
constexpr int kRegistersPerThread = 32;

struct KernelNames : std::unordered_map<const void*, std::string> {};

void name_kernel(const void* kernel, const char* name) {
    auto guard = stub::lock();
    stub::global<KernelNames>()[kernel] = name;
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void* stream) {
    bool is_empty = grid.x == 0 || grid.y == 0 || grid.z == 0;
    bool is_too_large = grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535;
    if (is_empty || is_too_large) return stub::fail(cudaErrorInvalidConfiguration);
    auto guard = stub::lock();
    stub::count_launch(stub::global<KernelNames>()[kernel]);
    double threads = 1.0 * grid.x * grid.y * grid.z * block.x * block.y;
    stub::enqueue(stream, stub::kLaunchSeconds + threads * kBytesPerThread / stub::kDeviceBytesPerSecond);
    return cudaSuccess;
}

// For `kernel<<<...>>>()`, nvcc writes code that pushes the launch's configuration and then pops it again.
thread_local cudaLaunchConfig_t pushed_configuration;

}  // namespace

// The functions that code from nvcc calls.

EXPORT void** __cudaRegisterFatBinary(void*) {
    static void* module;
    return &module;
}

EXPORT void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) { name_kernel(kernel, name); }

EXPORT cudaError_t __cudaGetKernel(const void** handle, const void* kernel) {
    *handle = kernel;
    return cudaSuccess;
}

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream) {
    pushed_configuration = {grid, block, shared_bytes, stream};
    return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, cudaStream_t* stream) {
    *grid = pushed_configuration.gridDim;
    *block = pushed_configuration.blockDim;
    *shared_bytes = pushed_configuration.dynamicSmemBytes;
    *stream = pushed_configuration.stream;
    return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
    return launch(kernel, grid, block, stream);
}

// The runtime.

EXPORT cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
    return launch(kernel, grid, block, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void**) {
    return launch(kernel, config->gridDim, config->blockDim, config->stream);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
    *attributes = {};
    attributes->maxThreadsPerBlock = 1024;
    attributes->numRegs = kRegistersPerThread;
    attributes->ptxVersion = attributes->binaryVersion = 90;
    return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                          unsigned) {
    *blocks = 2;
    return cudaSuccess;
}

// The driver, which Triton uses.

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
    *module = static_cast<CUmodule>(stub::new_handle());
    return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoad(CUmodule* module, const char* path) { return cuModuleLoadData(module, path); }

EXPORT CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
    *kernel = static_cast<CUfunction>(stub::new_handle());
    name_kernel(*kernel, name);
    return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
    *value = 0;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = 1024;
    if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = kRegistersPerThread;
    return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                               unsigned block_y, unsigned block_z, unsigned, CUstream stream, void**, void**) {
    return CUresult(launch(kernel, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, stream));
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void**, void**) {
    dim3 grid{config->gridDimX, config->gridDimY, config->gridDimZ};
    dim3 block{config->blockDimX, config->blockDimY, config->blockDimZ};
    return CUresult(launch(kernel, grid, block, config->hStream));
}
