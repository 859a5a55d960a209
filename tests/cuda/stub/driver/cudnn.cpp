// cuDNN's backend. Its frontend, which is part of PyTorch, runs for real and checks each attention call.
#include <cudnn_graph.h>

#include "stub.h"

EXPORT size_t cudnnGetCudartVersion() { return CUDART_VERSION; }

EXPORT cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
    *handle = static_cast<cudnnHandle_t>(stub::new_handle());
    return CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                  cudnnBackendDescriptor_t* descriptor) {
    if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) stub::count("cuDNN plans");
    *descriptor = static_cast<cudnnBackendDescriptor_t>(stub::new_handle());
    return CUDNN_STATUS_SUCCESS;
}

// Answers that there is one engine for any graph, that it needs no workspace, and that all other lists are empty.
EXPORT cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t, cudnnBackendAttributeName_t,
                                              cudnnBackendAttributeType_t type, int64_t room, int64_t* count,
                                              void* values) {
    if (count != nullptr) *count = type == CUDNN_TYPE_BACKEND_DESCRIPTOR || type == CUDNN_TYPE_INT64 ? 1 : 0;
    if (values == nullptr || room == 0) return CUDNN_STATUS_SUCCESS;
    if (type == CUDNN_TYPE_INT64) *static_cast<int64_t*>(values) = 0;
    if (type == CUDNN_TYPE_INT32) *static_cast<int32_t*>(values) = 0;
    return CUDNN_STATUS_SUCCESS;
}

EXPORT cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t, cudnnBackendDescriptor_t) {
    stub::count_launch("cuDNN");
    return CUDNN_STATUS_SUCCESS;
}
