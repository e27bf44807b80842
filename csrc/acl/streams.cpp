// Streams, events and host waits.
#include <algorithm>
#include <chrono>

#include "runtime.h"

namespace sim {

std::vector<Stream*> streams;

namespace {

// A host that asks this many times about unfinished work is polling, and lazy mode must give in.
constexpr int kPollsBeforeProgress = 1000;

// One recording of an event. Waits bind to the recording that was the latest when they were made.
struct Record {
  Stream* stream;
  int64_t work_before;
  bool reached = false;
  std::chrono::steady_clock::time_point time = {};
};

struct Event {
  std::shared_ptr<Record> latest;
  Graph* capture = nullptr;
};

int64_t work_submitted() { return counters.eager_launches + counters.replays; }

void count_host_wait(bool work_behind) {
  ++counters.host_waits;
  counters.idle_host_waits += !work_behind;
}

void note_unfinished_poll(Lock& lock) {
  static int64_t polls, work_at_first_poll;
  if (work_at_first_poll != work_submitted()) {
    work_at_first_poll = work_submitted();
    polls = 0;
  }
  if (++polls >= kPollsBeforeProgress) run_all_ready(lock);
}

}  // namespace

ACL_API Status aclrtCreateStream(Stream** stream) {
  Lock lock = lock_runtime();
  if (Status status = take_stream(current_device())) return status;
  *stream = new Stream{static_cast<int>(streams.size()), current_device()};
  streams.push_back(*stream);
  return kOk;
}

ACL_API Status aclrtCreateStreamWithConfig(Stream** stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}

// The object stays, because queued waits may point to it.
ACL_API Status aclrtDestroyStream(Stream* stream) {
  Lock lock = lock_runtime();
  return_streams(stream->device, 1);
  return kOk;
}

ACL_API Status aclrtDestroyStreamForce(Stream* stream) { return aclrtDestroyStream(stream); }

ACL_API Status aclrtStreamGetId(Stream* stream, int* id) {
  *id = stream->id;
  return kOk;
}

ACL_API Status aclrtStreamQuery(Stream* stream, int* busy) {
  Lock lock = lock_runtime();
  *busy = !stream->queue.empty();
  if (*busy) note_unfinished_poll(lock);
  return kOk;
}

ACL_API Status aclrtSynchronizeStream(Stream* stream) {
  Lock lock = lock_runtime();
  if (stream->capture) {
    stream->capture->spoilt = true;
    return fail(kStreamCaptured, "the host cannot wait for a stream during its capture");
  }
  count_host_wait(/*work_behind=*/false);
  return wait_until(lock, stream, [=] { return stream->queue.empty(); });
}

ACL_API Status aclrtSynchronizeStreamWithTimeout(Stream* stream, int) {
  return aclrtSynchronizeStream(stream);
}

ACL_API Status aclrtSynchronizeDevice() {
  Lock lock = lock_runtime();
  if (Status status = refuse_during_capture("a wait for the device")) return status;
  count_host_wait(/*work_behind=*/false);
  return wait_until(lock, nullptr, [index = current_device()] {
    return std::all_of(streams.begin(), streams.end(), [=](const Stream* stream) {
      return stream->device != index || stream->queue.empty();
    });
  });
}

ACL_API Status aclrtSynchronizeDeviceWithTimeout(int) { return aclrtSynchronizeDevice(); }

ACL_API Status aclrtCreateEventWithFlag(Event** event, uint32_t) {
  *event = new Event;
  return kOk;
}

ACL_API Status aclrtCreateEventExWithFlag(Event** event, uint32_t flag) {
  return aclrtCreateEventWithFlag(event, flag);
}

ACL_API Status aclrtDestroyEvent(Event* event) {
  Lock lock = lock_runtime();
  delete event;
  return kOk;
}

ACL_API Status aclrtRecordEvent(Event* event, Stream* stream) {
  Lock lock = lock_runtime();
  // A graph runs in the order of its capture, which satisfies the events inside it.
  event->capture = stream->capture;
  if (event->capture) return kOk;
  auto record = event->latest = std::make_shared<Record>(Record{stream, work_submitted()});
  return submit(lock, stream, {Task::kSignal, [=] {
                                 record->reached = true;
                                 record->time = std::chrono::steady_clock::now();
                               }});
}

ACL_API Status aclrtStreamWaitEvent(Stream* stream, Event* event) {
  Lock lock = lock_runtime();
  if (event->capture) return join_capture(stream, event->capture);
  const auto record = event->latest;
  if (!record) return kOk;
  return submit(lock, stream,
                {Task::kSignal, nullptr, [=] { return record->reached; }, record->stream});
}

ACL_API Status aclrtSynchronizeEvent(Event* event) {
  Lock lock = lock_runtime();
  if (event->capture) return fail(kEventCaptured, "the host cannot wait for a captured event");
  const auto record = event->latest;
  if (!record) return kOk;
  count_host_wait(/*work_behind=*/work_submitted() > record->work_before);
  return wait_until(lock, record->stream, [=] { return record->reached; });
}

ACL_API Status aclrtQueryEventStatus(Event* event, int* complete) {
  Lock lock = lock_runtime();
  *complete = !event->latest || event->latest->reached;
  if (!*complete) note_unfinished_poll(lock);
  return kOk;
}

ACL_API Status aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  Lock lock = lock_runtime();
  for (const Event* event : {start, end}) {
    if (!event->latest || !event->latest->reached) {
      return fail(kInvalidParameter, "timing an event that its stream has not reached");
    }
  }
  const auto elapsed = end->latest->time - start->latest->time;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return kOk;
}

// torch_npu builds ExternalEvent on these two: record writes 1, reset writes 0, wait awaits 1.
ACL_API Status aclrtValueWrite(uint64_t* flag, uint64_t value, uint32_t, Stream* stream) {
  Lock lock = lock_runtime();
  return submit(lock, stream, {Task::kSignal, [=] { *flag = value; }});
}

ACL_API Status aclrtValueWait(uint64_t* flag, uint64_t value, uint32_t, Stream* stream) {
  Lock lock = lock_runtime();
  return submit(lock, stream, {Task::kSignal, nullptr, [=] { return *flag == value; }});
}

}  // namespace sim
