// libhccl.so, under torch_npu's own ProcessGroupHCCL. It only passes each call on to
// vllm_accel/simulator/collectives.py. A collective that is not here is reported as missing by
// torch_npu, which looks each one up by name.
#include "../acl/runtime.h"

namespace {

// HcclResult, HcclDataType and HcclReduceOp are all C enums.
using Result = int;
using Comm = intptr_t;
constexpr int kNone = -1;

// Mirrored, field for field, in collectives.py.
struct Handlers {
  Result (*open)(char* root_info);
  Result (*join)(uint32_t ranks, const char* root_info, uint32_t rank, Comm* comm);
  Result (*collective)(const char* name, void* input, void* output, uint64_t count, int dtype,
                       int reduction, int root, Comm comm, sim::Stream* stream);
} handlers;

}  // namespace

ACL_API void simSetHcclHandlers(const Handlers* given) { handlers = *given; }

ACL_API Result HcclGetRootInfo(char* root_info) { return handlers.open(root_info); }

ACL_API Result HcclCommInitRootInfoConfig(uint32_t ranks, const char* root_info, uint32_t rank,
                                          const void*, Comm* comm) {
  return handlers.join(ranks, root_info, rank, comm);
}

ACL_API Result HcclAllReduce(void* input, void* output, uint64_t count, int dtype, int reduction,
                             Comm comm, sim::Stream* stream) {
  return handlers.collective(__func__, input, output, count, dtype, reduction, kNone, comm, stream);
}

// `count` is what each rank gives.
ACL_API Result HcclAllGather(void* input, void* output, uint64_t count, int dtype, Comm comm,
                             sim::Stream* stream) {
  return handlers.collective(__func__, input, output, count, dtype, kNone, kNone, comm, stream);
}

// `count` is what each rank gets.
ACL_API Result HcclReduceScatter(void* input, void* output, uint64_t count, int dtype,
                                 int reduction, Comm comm, sim::Stream* stream) {
  return handlers.collective(__func__, input, output, count, dtype, reduction, kNone, comm, stream);
}

ACL_API Result HcclBroadcast(void* buffer, uint64_t count, int dtype, uint32_t root, Comm comm,
                             sim::Stream* stream) {
  return handlers.collective(__func__, buffer, buffer, count, dtype, kNone, root, comm, stream);
}

// Every optional setting of a communicator is accepted, and none changes anything.
ACL_API uint32_t HcclGetCommConfigCapability() { return UINT32_MAX; }
ACL_API Result HcclSetConfig() { return sim::kOk; }

// A failure is reported by the next launch or host wait, and not to torch_npu's watchdog.
ACL_API Result HcclGetCommAsyncError(Comm, Result* error) { return *error = sim::kOk; }

// This may be called after Python has gone, so the connections last until the process ends.
ACL_API Result HcclCommDestroy(Comm) { return sim::kOk; }
