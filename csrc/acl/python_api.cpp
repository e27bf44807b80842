// What vllm_accel/simulator/runtime.py calls. None of this is part of CANN.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "runtime.h"

namespace sim {
namespace {

// Kernels live in Python, under an id. The runtime says when no task refers to one any more.
void (*run_kernel)(int64_t id);
std::mutex retired_mutex;
std::vector<int64_t>& retired = *new std::vector<int64_t>;  // outlives every task

struct Kernel {
  const int64_t id;
  explicit Kernel(int64_t id) : id(id) {}
  ~Kernel() {
    std::lock_guard guard(retired_mutex);
    retired.push_back(id);
  }
};

}  // namespace

ACL_API void simSetKernelRunner(void (*runner)(int64_t)) { run_kernel = runner; }

// A copy made by Python is scheduled as a kernel, and counted as a copy.
ACL_API Status simLaunch(Stream* stream, int64_t id, bool is_copy) {
  Lock lock = lock_runtime();
  if (is_copy && !stream->capture && !stream->updating) {
    --counters.eager_launches;
    ++counters.eager_copies;
  }
  auto kernel = std::make_shared<Kernel>(id);
  Status status = submit(lock, stream, {Task::kKernel, [kernel] { run_kernel(kernel->id); }});
  return status ? status : take_kernel_fault();
}

// The id of a kernel that will never run again, or -1.
ACL_API int64_t simTakeRetiredKernel() {
  std::lock_guard guard(retired_mutex);
  if (retired.empty()) return -1;
  const int64_t id = retired.back();
  retired.pop_back();
  return id;
}

ACL_API void simKernelFailed(const char* message) {
  Lock lock = lock_runtime();
  note_kernel_fault(message);
}

ACL_API void simSetError(const char* message) { fail(kKernelFailed, message); }

// Whether there was a task that lazy mode held back.
ACL_API int simRunOneLazyTask() {
  Lock lock = lock_runtime();
  return settings.lazy && run_one_ready(lock);
}

ACL_API void simGetCounters(Counters* out) {
  Lock lock = lock_runtime();
  *out = counters;
}

ACL_API void simGetSettings(Settings* out) {
  Lock lock = lock_runtime();
  *out = settings;
}

ACL_API void simSetSettings(const Settings* in) {
  Lock lock = lock_runtime();
  settings = *in;
  if (!settings.lazy) run_all_ready(lock);
}

// Zeroes memory by giving whole pages back to the host, so a KV cache costs RAM only as it fills.
ACL_API void simZero(char* start, size_t bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(start) % page);
  const size_t body = (bytes - head) / page * page;
  std::memset(start, 0, head);
  if (madvise(start + head, body, MADV_DONTNEED) != 0) std::memset(start + head, 0, body);
  std::memset(start + head + body, 0, bytes - head - body);
}

// A CUDA build of torch claims allocator option names as it loads, and torch_npu aborts if it
// cannot claim them too. `claimed` is torch's accessor for the set of names.
ACL_API void simReleaseAllocatorOption(std::unordered_set<std::string>& (*claimed)(),
                                       const char* name) {
  claimed().erase(name);
}

}  // namespace sim
