// cuBLAS. Every matrix product counts as a launch. The clock knows the size of the plain ones, which are nearly all.
#include <algorithm>

#include "stub.h"

namespace {

thread_local void* current_stream = nullptr;

int count_product() {
    stub::count_launch("cuBLAS");
    return 0;
}

}  // namespace

EXPORT int cublasCreate_v2(void** handle) {
    *handle = stub::new_handle();
    return 0;
}

EXPORT int cublasSetStream_v2(void*, void* stream) {
    current_stream = stream;
    return 0;
}

// The arguments that follow the sizes are not needed.
EXPORT int cublasGemmEx(void*, int, int, int m, int n, int k) {
    double flops = 2.0 * m * n * k;
    double bytes = 2.0 * (1.0 * m * n + 1.0 * m * k + 1.0 * n * k);
    double seconds = std::max(flops / stub::kMatmulFlopsPerSecond, bytes / stub::kDeviceBytesPerSecond);
    stub::enqueue(current_stream, stub::kLaunchSeconds + seconds);
    return count_product();
}

EXPORT int cublasGemmStridedBatchedEx() { return count_product(); }
EXPORT int cublasSgemm_v2() { return count_product(); }
EXPORT int cublasSgemmEx() { return count_product(); }
EXPORT int cublasSgemmStridedBatched() { return count_product(); }
EXPORT int cublasSgemv_v2() { return count_product(); }
EXPORT int cublasDgemm_v2() { return count_product(); }
EXPORT int cublasLtMatmul() { return count_product(); }

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*,
                                          int* algorithms_found) {
    *algorithms_found = 1;
    return 0;
}
