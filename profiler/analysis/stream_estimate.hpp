#pragma once

#include <cstdint>
#include <vector>

#include "offsim/profiler/analysis/dependencies.hpp"

namespace offsim::recorded {

// The work that a point in a stream follows: at most one operation of each stream.
using Marks = std::vector<OperationId>;

// Follows the streams while calls are read in order, and estimates when their work ends.
class StreamEstimate {
 public:
  StreamEstimate(const Activity& activity, Table<OperationId, Constraints>& constraints);

  // When the stream would be free for the operation, which is the next called one in it.
  Nanoseconds ready_for(OperationId id);
  // Also gives the operation the waits that its stream has gathered.
  void enqueue(OperationId id, Nanoseconds issued);
  void wait_for(StreamId stream, const Marks& marks);

  // Work without a call counts as issued once it has ended.
  Marks marks_of(StreamId stream, Nanoseconds now);
  [[nodiscard]] Nanoseconds end_of(const Marks& marks) const;
  [[nodiscard]] std::int64_t depth(StreamId stream, Nanoseconds now) const;
  // Of the work that is unfinished at `from`, the one that ends nearest to `to`.
  [[nodiscard]] OperationId ending_nearest(const std::vector<StreamId>& streams, Nanoseconds from,
                                           Nanoseconds to) const;

 private:
  struct Queue {
    std::vector<OperationId> operations;
    std::vector<Nanoseconds> ends;  // of those issued so far
    Marks waits;
  };

  void admit_uncalled(Queue& queue, Nanoseconds ended_by);
  void place(Queue& queue, Nanoseconds earliest);

  const Activity& activity_;
  Table<OperationId, Constraints>& constraints_;
  Table<StreamId, Queue> queues_;
  Table<OperationId, Nanoseconds> ends_;
};

}  // namespace offsim::recorded
