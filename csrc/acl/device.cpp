// Devices, their limits, and error messages.
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <sstream>
#include <utility>

#include "runtime.h"

namespace sim {
namespace {

constexpr char kCannVersion[] = "9.1.0";
constexpr int kCores = 40;

thread_local std::string recent_error;
thread_local int thread_device = -1;
int process_device = 0;  // for threads that never chose one
std::map<int, Device> devices;

// Read on each call, since launchers set it after importing torch. A bad entry ends the list.
int visible_devices() {
  const char* variable = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  if (!variable) return settings.devices;
  std::istringstream list(variable);
  std::set<int> seen;
  for (int index; list >> index && index >= 0 && index < settings.devices; list.ignore()) {
    if (!seen.insert(index).second) break;
  }
  return seen.size();
}

}  // namespace

Counters counters;
Settings settings;

Status fail(Status status, const std::string& message) {
  recent_error = "Simulated NPU: " + message;
  return status;
}

int current_device() { return thread_device < 0 ? process_device : thread_device; }

Device& device(int index) { return devices[index]; }

Status take_stream(int device_index) {
  if (device(device_index).streams_used >= settings.stream_quota) {
    return fail(kNoStreamResource, "all " + std::to_string(settings.stream_quota) +
                                       " streams are in use. Each live graph holds one.");
  }
  ++device(device_index).streams_used;
  ++counters.live_streams;
  return kOk;
}

void return_streams(int device_index, int count) {
  device(device_index).streams_used -= count;
  counters.live_streams -= count;
}

ACL_API const char* aclGetRecentErrMsg() {
  thread_local std::string shown;
  shown = std::exchange(recent_error, "");
  return shown.c_str();
}

ACL_API Status aclrtGetDeviceCount(uint32_t* count) {
  *count = visible_devices();
  return kOk;
}

ACL_API Status aclrtSetDevice(int index) {
  Lock lock = lock_runtime();
  if (index < 0 || index >= visible_devices()) {
    return fail(kInvalidDevice, "there is no device " + std::to_string(index) + " among the " +
                                    std::to_string(visible_devices()) + " visible");
  }
  thread_device = process_device = index;
  return kOk;
}

ACL_API Status aclrtGetDevice(int* index) {
  Lock lock = lock_runtime();
  *index = current_device();
  return kOk;
}

// A device has one context, whose handle is its index plus one.
ACL_API Status aclrtGetCurrentContext(intptr_t* context) {
  Lock lock = lock_runtime();
  *context = current_device() + 1;
  return kOk;
}

ACL_API Status aclrtSetCurrentContext(intptr_t context) { return aclrtSetDevice(context - 1); }

ACL_API const char* aclrtGetSocName() { return "Ascend910B3"; }

// Queries with one answer, written through their last argument.
#define ACL_CONSTANT(name, value, ...) \
  ACL_API Status name(__VA_ARGS__) {   \
    *answer = value;                   \
    return kOk;                        \
  }
ACL_CONSTANT(aclrtGetPrimaryCtxState, 1, int, uint32_t*, int* answer)
ACL_CONSTANT(aclGetDeviceCapability, kCores, uint32_t, int, int64_t* answer)
ACL_CONSTANT(aclrtGetDeviceInfo, kCores, uint32_t, int, int64_t* answer)
ACL_CONSTANT(aclrtGetDeviceResLimit, kCores, int, int, uint32_t* answer)

ACL_API Status aclsysGetVersionStr(const char*, char* version) {
  std::strcpy(version, kCannVersion);
  return kOk;
}

ACL_API Status aclsysGetCANNVersion(int, char* version) { return aclsysGetVersionStr("", version); }

}  // namespace sim
