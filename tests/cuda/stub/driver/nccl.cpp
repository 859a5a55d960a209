// NCCL, for one process that stands for rank 0 of a group. Values are right only if the group has no other rank.
#include <nccl.h>

#include "stub.h"

struct ncclComm {
    int ranks;
    int rank;
};

namespace {

constexpr double kLatencySeconds = 1e-5;

size_t bytes_of(size_t elements, ncclDataType_t type) {
    switch (type) {
        case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * elements;
        case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * elements;
        case ncclFloat16: case ncclBfloat16: return 2 * elements;
        default: return elements;
    }
}

// Counts a collective in which this rank exchanges `bytes_per_peer` with each of the others.
ncclResult_t collective(const char* name, size_t bytes_per_peer, ncclComm_t group, cudaStream_t stream) {
    stub::count_launch(name);
    stub::enqueue(stream, kLatencySeconds + bytes_per_peer * (group->ranks - 1) / stub::kNvlinkBytesPerSecond);
    return ncclSuccess;
}

template <class Value>
ncclResult_t answer(Value* result, Value value) {
    *result = value;
    return ncclSuccess;
}

}  // namespace

EXPORT ncclResult_t ncclGetVersion(int* version) { return answer(version, NCCL_VERSION_CODE); }
EXPORT ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) { return answer(error, ncclSuccess); }
EXPORT ncclResult_t ncclCommCount(ncclComm_t group, int* ranks) { return answer(ranks, group->ranks); }
EXPORT ncclResult_t ncclCommUserRank(ncclComm_t group, int* rank) { return answer(rank, group->rank); }

EXPORT ncclResult_t ncclCommInitRank(ncclComm_t* group, int ranks, ncclUniqueId, int rank) {
    return answer(group, new ncclComm{ranks, rank});
}

EXPORT ncclResult_t ncclCommInitRankConfig(ncclComm_t* group, int ranks, ncclUniqueId id, int rank, ncclConfig_t*) {
    return ncclCommInitRank(group, ranks, id, rank);
}

// The new group has all of the parent's ranks.
EXPORT ncclResult_t ncclCommSplit(ncclComm_t parent, int, int, ncclComm_t* group, ncclConfig_t*) {
    return answer(group, new ncclComm(*parent));
}

EXPORT ncclResult_t ncclAllGather(const void* sent, void* received, size_t elements, ncclDataType_t type,
                                  ncclComm_t group, cudaStream_t stream) {
    size_t bytes = bytes_of(elements, type);
    stub::copy_values(static_cast<char*>(received) + group->rank * bytes, sent, bytes);
    return collective("NCCL all-gather", bytes, group, stream);
}

EXPORT ncclResult_t ncclReduceScatter(const void* sent, void* received, size_t elements, ncclDataType_t type,
                                      ncclRedOp_t, ncclComm_t group, cudaStream_t stream) {
    size_t bytes = bytes_of(elements, type);
    stub::copy_values(received, static_cast<const char*>(sent) + group->rank * bytes, bytes);
    return collective("NCCL reduce-scatter", bytes, group, stream);
}

EXPORT ncclResult_t ncclAllReduce(const void* sent, void* received, size_t elements, ncclDataType_t type, ncclRedOp_t,
                                  ncclComm_t group, cudaStream_t stream) {
    size_t bytes = bytes_of(elements, type);
    stub::copy_values(received, sent, bytes);
    return collective("NCCL all-reduce", 2 * bytes / group->ranks, group, stream);
}

EXPORT ncclResult_t ncclBroadcast(const void* sent, void* received, size_t elements, ncclDataType_t type, int,
                                  ncclComm_t group, cudaStream_t stream) {
    size_t bytes = bytes_of(elements, type);
    stub::copy_values(received, sent, bytes);
    return collective("NCCL broadcast", bytes / group->ranks, group, stream);
}

EXPORT ncclResult_t ncclBcast(void* buffer, size_t elements, ncclDataType_t type, int root, ncclComm_t group,
                              cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, elements, type, root, group, stream);
}

EXPORT ncclResult_t ncclAlltoAll(const void* sent, void* received, size_t elements, ncclDataType_t type,
                                 ncclComm_t group, cudaStream_t stream) {
    size_t bytes = bytes_of(elements, type);
    stub::copy_values(received, sent, bytes);
    return collective("NCCL all-to-all", bytes, group, stream);
}

// An all-to-all with uneven parts is a group of sends, which NCCL launches as one kernel.
EXPORT ncclResult_t ncclSend(const void*, size_t elements, ncclDataType_t type, int peer, ncclComm_t group,
                             cudaStream_t stream) {
    if (peer == group->rank) return collective("NCCL all-to-all", 0, group, stream);
    stub::enqueue(stream, bytes_of(elements, type) / stub::kNvlinkBytesPerSecond);
    return ncclSuccess;
}
