// Device and pinned memory, both mapped from the host. Untouched pages cost no RAM.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "runtime.h"

namespace sim {
namespace {

constexpr int kHost = -1;
// torch_npu frees the flag of an external event while tasks may still name it, so blocks smaller
// than any of its allocator's segments stay readable.
constexpr size_t kSmallestSegment = 1 << 20;

struct Block {
  size_t bytes;
  int device;
};
std::map<const char*, Block> blocks;

Status allocate(void** pointer, size_t bytes, int device_index) {
  bytes = std::max<size_t>(bytes, 1);
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*pointer == MAP_FAILED) return fail(kOutOfMemory, "the host is out of memory");
  blocks[static_cast<char*>(*pointer)] = {bytes, device_index};
  if (device_index != kHost) {
    device(device_index).memory_used += bytes;
    counters.memory_bytes += bytes;
  }
  return kOk;
}

Status release(void* pointer) {
  Lock lock = lock_runtime();
  const auto found = blocks.find(static_cast<char*>(pointer));
  if (found == blocks.end()) return fail(kInvalidParameter, "freeing memory that is not allocated");
  const Block block = found->second;
  blocks.erase(found);
  if (block.device != kHost) {
    device(block.device).memory_used -= block.bytes;
    counters.memory_bytes -= block.bytes;
  }
  if (block.bytes >= kSmallestSegment) {
    run_all_ready(lock);
    // The addresses are never reused, so a graph that still points here faults, as on a device.
    mmap(pointer, block.bytes, PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  }
  return kOk;
}

int64_t free_bytes() {
  return std::max<int64_t>(settings.memory_bytes - device(current_device()).memory_used, 0);
}

}  // namespace

ACL_API Status aclrtGetMemInfo(int, size_t* free, size_t* total) {
  Lock lock = lock_runtime();
  *free = free_bytes();
  *total = settings.memory_bytes;
  return kOk;
}

ACL_API Status aclrtMalloc(void** pointer, size_t bytes, int) {
  Lock lock = lock_runtime();
  if (bytes > static_cast<size_t>(free_bytes())) return fail(kOutOfMemory, "out of memory");
  return allocate(pointer, bytes, current_device());
}

ACL_API Status aclrtMallocAlign32(void** pointer, size_t bytes, int policy) {
  return aclrtMalloc(pointer, bytes, policy);
}

ACL_API Status aclrtMallocHost(void** pointer, size_t bytes) {
  Lock lock = lock_runtime();
  return allocate(pointer, bytes, kHost);
}

ACL_API Status aclrtMallocHostWithCfg(void** pointer, size_t bytes, void*) {
  return aclrtMallocHost(pointer, bytes);
}

ACL_API Status aclrtFree(void* pointer) { return release(pointer); }

ACL_API Status aclrtFreeHost(void* pointer) { return release(pointer); }

struct Location {
  uint32_t device;
  enum : uint32_t { kPinned, kDevice, kPageable } type;
};

ACL_API Status aclrtPointerGetAttributes(const char* pointer, Location* location) {
  Lock lock = lock_runtime();
  *location = {0, Location::kPageable};
  const auto after = blocks.upper_bound(pointer);
  if (after == blocks.begin()) return kOk;
  const auto& [start, block] = *std::prev(after);
  if (pointer >= start + block.bytes) return kOk;
  if (block.device == kHost) {
    location->type = Location::kPinned;
  } else {
    *location = {static_cast<uint32_t>(block.device), Location::kDevice};
  }
  return kOk;
}

ACL_API Status aclrtMemcpy(void* to, size_t, const void* from, size_t bytes, int) {
  Lock lock = lock_runtime();
  if (Status status = refuse_during_capture("a blocking copy")) return status;
  std::memmove(to, from, bytes);
  return kOk;
}

ACL_API Status aclrtMemcpyAsync(void* to, size_t, const void* from, size_t bytes, int,
                                Stream* stream) {
  Lock lock = lock_runtime();
  return submit(lock, stream, {Task::kCopy, [=] { std::memmove(to, from, bytes); }});
}

ACL_API Status aclrtMemset(void* to, size_t, int value, size_t bytes) {
  std::memset(to, value, bytes);
  return kOk;
}

ACL_API Status aclrtMemsetAsync(void* to, size_t, int value, size_t bytes, Stream* stream) {
  Lock lock = lock_runtime();
  return submit(lock, stream, {Task::kCopy, [=] { std::memset(to, value, bytes); }});
}

}  // namespace sim
