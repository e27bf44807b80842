// A host-memory stand-in for CANN's libascendcl.so, enough for the real torch_npu to run on.
//
// "Device" memory is ordinary memory, a stream is a queue of tasks, and a kernel is a call into
// Python. There is no device thread: whichever host thread submits or waits runs the tasks.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#define ACL_API extern "C" __attribute__((visibility("default")))

namespace sim {

// CANN's own error codes: torch_npu looks them up for its messages.
enum Status : int {
  kOk = 0,
  kInvalidParameter = 107000,
  kInvalidDevice = 107001,
  kStreamCaptured = 107027,
  kEventCaptured = 107028,
  kStreamNotCaptured = 107029,
  kNotAllowedInCapture = 107030,
  kTaskGroupStatus = 107033,
  kNotSupported = 207000,
  kOutOfMemory = 207001,
  kNoStreamResource = 207008,
  kKernelFailed = 507011,
  kWaitTimedOut = 507046,
};

// Every entry point holds this one lock, but no thread holds it while a kernel runs.
using Lock = std::unique_lock<std::mutex>;
Lock lock_runtime();

// Keeps `message` for aclGetRecentErrMsg, and returns `status`.
Status fail(Status status, const std::string& message);

struct Stream;

struct Task {
  enum Kind { kKernel, kCopy, kSignal };  // signals: records, waits and graph updates
  Kind kind = kSignal;
  std::function<void()> run = nullptr;
  std::function<bool()> ready = nullptr;  // the stream stalls here until this holds
  Stream* unblocked_by = nullptr;         // who makes `ready` true, where that is known
};

// A graph shares its tasks with the queues that replay it, so an update reaches queued replays too.
using TaskList = std::vector<std::shared_ptr<Task>>;

struct Graph {
  uint32_t id;
  int device;
  int streams_held = 0;
  TaskList tasks = {};
  std::vector<std::unique_ptr<TaskList>> groups = {};
  bool spoilt = false;  // an illegal call was made during its capture
};

struct Stream {
  int id;
  int device;
  std::deque<std::shared_ptr<Task>> queue = {};
  Graph* capture = nullptr;      // tasks go to this graph, and not to the queue
  TaskList* group = nullptr;     // and to this task group of it
  TaskList* updating = nullptr;  // tasks go to `replacements`, for this task group
  TaskList replacements = {};
};

// These two are mirrored, field for field, in vllm_accel/simulator/runtime.py.
struct Counters {
  int64_t replays, updates, host_waits, idle_host_waits, eager_launches, eager_copies, captures;
  int64_t live_streams, live_graphs, memory_bytes;
};
struct Settings {
  int64_t devices, memory_bytes, stream_quota, lazy;
};

struct Device {
  int64_t memory_used = 0;
  int64_t streams_used = 0;
};

extern Counters counters;
extern Settings settings;
extern std::vector<Stream*> streams;

// device.cpp
int current_device();
Device& device(int index);
Status take_stream(int device_index);
void return_streams(int device_index, int count);

// graphs.cpp
Status join_capture(Stream* stream, Graph* graph);
Status refuse_during_capture(const std::string& what);

// scheduler.cpp
Status submit(Lock& lock, Stream* stream, Task task);
void enqueue(Lock& lock, Stream* stream, const TaskList& tasks);
// Blocks the host until `done`, which `awaited` (null: every stream) is to bring about.
Status wait_until(Lock& lock, Stream* awaited, const std::function<bool()>& done);
void run_all_ready(Lock& lock);
bool run_one_ready(Lock& lock);
void note_kernel_fault(const std::string& message);
Status take_kernel_fault();

}  // namespace sim
