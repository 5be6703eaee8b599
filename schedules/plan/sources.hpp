#pragma once

#include <array>
#include <optional>
#include <vector>

#include "offsim/schedules/plan/plan.hpp"
#include "offsim/schedules/plan/read_ahead.hpp"
#include "offsim/schedules/weights.hpp"

namespace offsim::planning {

// Those that the plan reads from the checkpoint's files. Loading leaves the others in RAM.
Table<TensorId, char> tensors_in_files(const Workload& workload, const Plan& plan);

// Where a plan's groups wait on the host, and what each upload reads.
class Sources {
 public:
  Sources(const Plan& plan, Builder& builder, Weights& weights, StreamId copy);

  // The set-up, in this order.
  void load();
  [[nodiscard]] Storage of_resident(TensorId tensor);
  void pack(ComponentId component, const std::vector<WeightGroup>& groups);
  void start_staging();

  [[nodiscard]] ReadAhead* reader() { return reader_ ? &*reader_ : nullptr; }
  [[nodiscard]] bool is_read_ahead(ComponentId component, std::int32_t group) const;
  // As ReadAhead::read.
  bool read(const ReadAhead::Name& name);

  // Emits the upload into `target`, which takes its memory from the pool of `pool`, and records `arrived`.
  void upload(const ReadAhead::Name& name, BufferId target, StreamId pool, EventId arrived);

  void describe(State& state) const;

 private:
  struct Waiting {
    const WeightGroup* group = nullptr;
    Bytes bytes;
    Storage packed;                 // null on disk
    std::vector<BufferId> buffers;  // that, or its tensors' files
    BufferId view;                  // of its file, if it has been uploaded from there
  };

  Storage read_files(const std::vector<TensorId>& tensors, Place place);

  const Plan& plan_;
  Builder& builder_;
  Weights& weights_;
  const StreamId copy_;
  const Table<TensorId, char> in_files_;
  Table<TensorId, Storage> files_;  // where loading left the tensors that are read from there
  Table<ComponentId, std::vector<Waiting>> waiting_;
  std::array<EventId, 2> staged_;  // the last two uploads from staging blocks, where the host thread stages
  std::int64_t staging_turn_ = 0;
  std::optional<ReadAhead> reader_;
};

}  // namespace offsim::planning
