// Graph capture, replay, and the update of task groups. CANN calls a graph a "model RI".
#include <algorithm>
#include <set>
#include <utility>

#include "runtime.h"

namespace sim {
namespace {

enum CaptureMode : int { kGlobal, kThreadLocal, kRelaxed };

thread_local CaptureMode thread_mode = kGlobal;
std::set<Graph*> open_captures;
std::set<const TaskList*> live_groups;

}  // namespace

// A graph keeps one stream of the quota for each stream that took part in its capture.
Status join_capture(Stream* stream, Graph* graph) {
  if (!open_captures.count(graph)) {
    return fail(kEventCaptured, "waiting for an event of a capture that has ended");
  }
  if (stream->capture == graph) return kOk;
  if (stream->capture) return fail(kStreamCaptured, "the stream is already in another capture");
  if (Status status = take_stream(graph->device)) return status;
  ++graph->streams_held;
  stream->capture = graph;
  return kOk;
}

Status refuse_during_capture(const std::string& what) {
  if (open_captures.empty() || thread_mode == kRelaxed) return kOk;
  for (Graph* graph : open_captures) graph->spoilt = true;
  return fail(kNotAllowedInCapture, what + " is not allowed during a capture");
}

ACL_API Status aclmdlRICaptureThreadExchangeMode(CaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return kOk;
}

ACL_API Status aclmdlRICaptureBegin(Stream* stream, CaptureMode) {
  Lock lock = lock_runtime();
  auto* graph = new Graph{static_cast<uint32_t>(counters.captures + 1), stream->device};
  open_captures.insert(graph);
  if (Status status = join_capture(stream, graph)) {
    open_captures.erase(graph);
    delete graph;
    return status;
  }
  ++counters.captures;
  ++counters.live_graphs;
  return kOk;
}

ACL_API Status aclmdlRICaptureGetInfo(Stream* stream, int* active, Graph** graph) {
  Lock lock = lock_runtime();
  Graph* capture = stream ? stream->capture : nullptr;
  *active = capture != nullptr;
  if (graph) *graph = capture;
  return kOk;
}

ACL_API Status aclmdlRICaptureEnd(Stream* stream, Graph** graph) {
  Lock lock = lock_runtime();
  if (!stream->capture) return fail(kStreamNotCaptured, "the stream is not being captured");
  *graph = stream->capture;
  open_captures.erase(*graph);
  for (Stream* member : streams) {
    if (member->capture != *graph) continue;
    (*graph)->spoilt |= member->group != nullptr;
    member->capture = nullptr;
    member->group = nullptr;
  }
  return kOk;
}

ACL_API Status aclmdlRIGetId(Graph* graph, uint32_t* id) {
  *id = graph->id;
  return kOk;
}

ACL_API Status aclmdlRIDestroy(Graph* graph) {
  Lock lock = lock_runtime();
  for (const auto& group : graph->groups) live_groups.erase(group.get());
  return_streams(graph->device, graph->streams_held);
  --counters.live_graphs;
  delete graph;
  return kOk;
}

ACL_API Status aclmdlRIExecuteAsync(Graph* graph, Stream* stream) {
  Lock lock = lock_runtime();
  if (graph->spoilt) return fail(kInvalidParameter, "replaying a graph whose capture failed");
  if (stream->capture) return fail(kStreamCaptured, "a graph cannot be replayed into a capture");
  ++counters.replays;
  enqueue(lock, stream, graph->tasks);
  return kOk;
}

ACL_API Status aclmdlRICaptureTaskGrpBegin(Stream* stream) {
  Lock lock = lock_runtime();
  if (!stream->capture) return fail(kStreamNotCaptured, "a task group needs a capture");
  if (stream->group) return fail(kTaskGroupStatus, "task groups do not nest");
  stream->group = stream->capture->groups.emplace_back(std::make_unique<TaskList>()).get();
  live_groups.insert(stream->group);
  return kOk;
}

ACL_API Status aclmdlRICaptureTaskGrpEnd(Stream* stream, TaskList** group) {
  Lock lock = lock_runtime();
  if (!stream->group) return fail(kTaskGroupStatus, "no task group was begun");
  *group = std::exchange(stream->group, nullptr);
  return kOk;
}

ACL_API Status aclmdlRICaptureTaskUpdateBegin(Stream* stream, TaskList* group) {
  Lock lock = lock_runtime();
  if (stream->capture) return fail(kStreamCaptured, "an update cannot be captured");
  if (stream->updating) return fail(kTaskGroupStatus, "the previous update was not ended");
  if (!live_groups.count(group)) return fail(kInvalidParameter, "updating a destroyed graph");
  stream->updating = group;
  return kOk;
}

// The update is itself a task: it lands when its stream reaches it, whatever replays are doing.
ACL_API Status aclmdlRICaptureTaskUpdateEnd(Stream* stream) {
  Lock lock = lock_runtime();
  if (!stream->updating) return fail(kTaskGroupStatus, "no update was begun");
  const TaskList targets = *std::exchange(stream->updating, nullptr);
  const TaskList replacements = std::exchange(stream->replacements, {});
  if (replacements.size() != targets.size()) {
    return fail(kTaskGroupStatus, "an update of " + std::to_string(replacements.size()) +
                                      " tasks for a group of " + std::to_string(targets.size()));
  }
  ++counters.updates;
  return submit(lock, stream, {Task::kSignal, [=] {
                                 for (size_t i = 0; i < targets.size(); ++i) {
                                   *targets[i] = *replacements[i];
                                 }
                               }});
}

}  // namespace sim
