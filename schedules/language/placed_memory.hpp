#pragma once

#include <map>
#include <utility>
#include <vector>

#include "offsim/schedules/language/placement.hpp"

namespace offsim {

// Where a Placement's weights and caches are, and the pools for those that come and go.
class PlacedMemory {
 public:
  PlacedMemory(Builder& builder, Weights& weights, ComponentId component, const Placement& placement);

  void set_up();

  struct Sizes {
    Bytes working;
    Bytes streamed;
    Bytes experts;
  };
  // Makes the device hold the phase's resident weights and these pools. True if the experts' pool is new.
  bool arrange(const Phase& phase, Sizes sizes);

  [[nodiscard]] BufferId on_host(TensorId tensor) const { return buffer_of(host_[tensor]); }
  [[nodiscard]] BufferId on_device(TensorId tensor) const { return buffer_of(device_[tensor]); }
  [[nodiscard]] bool is_duplicated(TensorId tensor) const;
  [[nodiscard]] BufferId cache(std::int32_t layer) const;  // none where it has no buffer of its own
  [[nodiscard]] Bytes stream_room() const { return stream_pool().bytes; }

  // These only declare a buffer; the caller allocates and frees it.
  BufferId streamed_view(TensorId tensor, SlicesId range, Bytes bytes);
  BufferId cached_view(TensorId tensor, SlicesId range, Bytes bytes);
  BufferId streamed_cache(std::int32_t layer, Bytes bytes);
  BufferId device_handover(Bytes bytes);

  // Host buffers that grow to the most that was asked of them.
  BufferId host_handover(Bytes bytes) { return at_least(handover_, bytes); }
  BufferId swap_space(Bytes bytes) { return at_least(swap_, bytes); }

  void describe(State& state) const;

 private:
  struct Block {
    Buffer kind;
    BufferId buffer;
    Bytes bytes;
  };

  void resize(Block& block, Bytes bytes);
  BufferId at_least(Block& block, Bytes bytes);
  [[nodiscard]] const Block& stream_pool() const { return streamed_.buffer.valid() ? streamed_ : working_; }
  BufferId view(const Block& pool, TensorId tensor, SlicesId range, Bytes bytes);
  void set_up_weight(TensorId tensor);

  Builder& builder_;
  const Workload& workload_;
  const Placement& placement_;
  std::vector<TensorId> tensors_;  // that the runtime loads
  Table<TensorId, Storage> host_;
  Table<TensorId, Storage> device_;
  std::vector<BufferId> caches_;
  Block working_{{.name = "working memory"}};
  Block streamed_{{.name = "stream buffer"}};
  Block experts_{{.name = "expert cache"}};
  Block handover_{{.name = "handover", .place = Place::PinnedPacked, .contents = Contents::Handover}};
  Block swap_{{.name = "evicted experts", .place = Place::PinnedPacked, .contents = Contents::State}};
  std::map<std::pair<const Block*, Bytes>, BufferId> blocks_;
  std::map<std::tuple<BufferId, TensorId, SlicesId>, BufferId> views_;
  std::map<std::tuple<BufferId, std::int32_t, Bytes>, BufferId> streamed_caches_;
  std::map<std::pair<BufferId, Bytes>, BufferId> device_handovers_;
};

}  // namespace offsim
