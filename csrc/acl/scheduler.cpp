// Decides when queued tasks run.
//
// By default a task runs as soon as it can. In lazy mode the device is as unhelpful as the rules
// allow: signals and graph updates still land at once, but a kernel or a copy runs only when a host
// wait depends on it. A missing dependency then goes wrong on every run.
#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <thread>
#include <utility>

#include "runtime.h"

// Weak, so that the library builds without Python's headers.
extern "C" {
__attribute__((weak)) int PyGILState_Check();
__attribute__((weak)) void* PyEval_SaveThread();
__attribute__((weak)) void PyEval_RestoreThread(void*);
}

namespace sim {
namespace {

// How long a stalled wait gives another thread to submit the record that it lacks.
constexpr std::chrono::seconds kPatience{30};

std::mutex mutex;
// Never destroyed: daemon threads may be waiting on it when the process exits.
std::condition_variable& changed = *new std::condition_variable;
std::thread::id runner;  // the thread that is inside a kernel, if any
std::thread::id last_submitter;
std::string kernel_fault;

// A forked child must not inherit the lock from a thread that it does not have.
const int fork_guard =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

bool kernel_running() { return runner != std::thread::id(); }

bool can_step(const Stream* stream) {
  if (stream->queue.empty()) return false;
  const Task& head = *stream->queue.front();
  return !head.ready || head.ready();
}

void step(Lock& lock, Stream* stream) {
  const Task task = *stream->queue.front();
  if (task.kind != Task::kKernel) {
    if (task.run) task.run();
  } else if (kernel_fault.empty()) {  // after a fault, kernels would run on garbage and hide it
    // A kernel takes the GIL, whose holder may be waiting for our lock.
    runner = std::this_thread::get_id();
    lock.unlock();
    task.run();
    lock.lock();
    runner = {};
    changed.notify_all();
  }
  stream->queue.pop_front();
}

Stream* find_ready(bool signals_only) {
  for (Stream* stream : streams) {
    if (can_step(stream) && (!signals_only || stream->queue.front()->kind == Task::kSignal)) {
      return stream;
    }
  }
  return nullptr;
}

void run_ready(Lock& lock, bool signals_only) {
  // A thread that is inside a kernel picks up the new tasks when it comes out.
  while (!kernel_running()) {
    Stream* stream = find_ready(signals_only);
    if (!stream) return;
    do {
      step(lock, stream);
    } while (!signals_only && can_step(stream));
  }
}

// The stream that must move for `awaited` to move.
Stream* find_needed(Stream* awaited) {
  for (size_t hops = 0; awaited && !awaited->queue.empty() && hops < streams.size(); ++hops) {
    if (can_step(awaited)) return awaited;
    awaited = awaited->queue.front()->unblocked_by;
  }
  return find_ready(/*signals_only=*/false);
}

// Sleeps without the GIL, which the thread that we wait for needs. False if nothing happened.
bool await_other_thread(Lock& lock) {
  void* python = PyGILState_Check && PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  const bool woken = changed.wait_for(lock, kPatience) == std::cv_status::no_timeout;
  if (python) {
    lock.unlock();
    PyEval_RestoreThread(python);
    lock.lock();
  }
  return woken;
}

Status report_deadlock() {
  std::string stalled;
  for (const Stream* stream : streams) {
    if (!stream->queue.empty()) stalled += " " + std::to_string(stream->id);
  }
  return fail(kWaitTimedOut,
              "deadlock: the host waits for work that waits for an event that nothing will record "
              "(stalled streams:" + stalled + "). A replay needs one record for each external "
              "event in its graph, submitted before the host waits.");
}

}  // namespace

Lock lock_runtime() { return Lock(mutex); }

void run_all_ready(Lock& lock) { run_ready(lock, /*signals_only=*/false); }

bool run_one_ready(Lock& lock) {
  Stream* stream = kernel_running() ? nullptr : find_ready(/*signals_only=*/false);
  if (!stream) return false;
  step(lock, stream);
  run_ready(lock, /*signals_only=*/settings.lazy);
  return true;
}

void enqueue(Lock& lock, Stream* stream, const TaskList& tasks) {
  stream->queue.insert(stream->queue.end(), tasks.begin(), tasks.end());
  last_submitter = std::this_thread::get_id();
  changed.notify_all();
  run_ready(lock, /*signals_only=*/settings.lazy);
}

Status submit(Lock& lock, Stream* stream, Task task) {
  if (!stream) return fail(kInvalidParameter, "a task was submitted to a null stream");
  auto shared = std::make_shared<Task>(std::move(task));
  if (stream->updating) {
    stream->replacements.push_back(shared);
  } else if (stream->capture) {
    stream->capture->tasks.push_back(shared);
    if (stream->group) stream->group->push_back(shared);
  } else {
    counters.eager_launches += shared->kind == Task::kKernel;
    counters.eager_copies += shared->kind == Task::kCopy;
    enqueue(lock, stream, {shared});
  }
  return kOk;
}

Status wait_until(Lock& lock, Stream* awaited, const std::function<bool()>& done) {
  const auto self = std::this_thread::get_id();
  if (runner == self) return fail(kNotSupported, "a kernel cannot wait for the device");
  while (!done()) {
    if (kernel_running()) {
      await_other_thread(lock);
    } else if (Stream* stream = find_needed(awaited)) {
      step(lock, stream);
      run_ready(lock, /*signals_only=*/settings.lazy);
    } else if (last_submitter == self || !await_other_thread(lock)) {
      return report_deadlock();
    }
  }
  return take_kernel_fault();
}

void note_kernel_fault(const std::string& message) {
  if (kernel_fault.empty()) kernel_fault = message;
}

Status take_kernel_fault() {
  return kernel_fault.empty() ? kOk : fail(kKernelFailed, std::exchange(kernel_fault, ""));
}

}  // namespace sim
