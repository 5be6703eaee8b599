#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "offsim/schedules/plan/plan.hpp"

// When a pass needs each group of a plan, and when an upload has room. The lowering and the planner's
// estimate share this. A pass's module entries and exits are its markers, numbered together from 0.
namespace offsim::planning {

// A kernel between the markers `gap - 1` and `gap` reads the item.
struct Reading {
  std::int32_t gap = 0;
  std::int32_t item = 0;
};

struct PassReadings {
  std::int32_t markers = 0;
  std::vector<Reading> readings;  // the items are tensors
};

// Follows a pass and says which entries and exits are markers. No hook can sit inside a block that is
// compiled on its own.
class Markers {
 public:
  explicit Markers(const Workload& workload) : workload_(workload) {}

  bool enter(ModuleId module) { return std::exchange(depth_, depth_ + is_compiled_block(module)) == 0; }
  bool exit(ModuleId module) { return (depth_ -= is_compiled_block(module)) == 0; }
  bool take(const Step& step);

 private:
  [[nodiscard]] bool is_compiled_block(ModuleId module) const;

  const Workload& workload_;
  int depth_ = 0;
};

PassReadings readings_of(const Workload& workload, const Pass& pass);

// Tensors read before a pass's first marker or after its last. No hook can move them, so they are resident.
std::vector<TensorId> read_outside_modules(const Workload& workload, ComponentId component);

struct SizedGroup {
  Bytes bytes;
  Keep keep = Keep::Use;
  std::uint32_t stays = 0;  // as WeightGroup::stays
};

// Where a pass's path is settled only as it runs, uploads follow the fullest pass.
enum class Forecast : std::uint8_t {
  Right,
  Skipped,     // the fullest pass has it and this one has not; `need` is where that shows
  Unforeseen,  // only this pass has it, so its upload cannot start before it is needed
};

// One stay of a group on the device.
struct Use {
  std::int32_t group = 0;
  std::int32_t occurrence = 0;  // how many uses of the group come before it in the pass
  std::int32_t need = 0;        // the marker before its first read
  std::int32_t release = 0;     // the marker after its last
  Bytes bytes;
  Bytes offset;       // in the buffer, where that is an arena
  bool kept = false;  // for the stage, outside the buffer
  Forecast forecast = Forecast::Right;
  std::uint32_t stays = 0;  // as its group's
};

// Where a pass is in the period of the groups' turns.
class Phase {
 public:
  Phase() = default;
  Phase(std::size_t pass, std::int32_t period, bool is_last)
      : before_(pass > 0 ? 1U << (pass - 1) % period : 0), after_(is_last ? 0 : 1U << pass % period) {}

  [[nodiscard]] bool inherits(const Use& use) const {
    return (use.stays & before_) != 0;
  }  // from the pass before
  [[nodiscard]] bool passes_on(const Use& use) const { return (use.stays & after_) != 0; }

 private:
  std::uint32_t before_ = 0;
  std::uint32_t after_ = 0;
};

// Of a group that stays for the stage.
enum class KeptState : std::uint8_t { Away, Issued, Present };

// In the order of need. `group_of` is indexed by item; resident groups have no uses.
std::vector<Use> find_uses(std::span<const Reading> readings, std::span<const std::int32_t> group_of,
                           std::span<const SizedGroup> groups);

// The uses of a pass with that many markers, with those between them that `fullest` expects.
std::vector<Use> with_forecast(const std::vector<Use>& uses, const std::vector<Use>& fullest,
                               std::int32_t markers);

// PyTorch's allocator sizes large segments in these steps. An arena fills its segment, so that no activation
// settles in the rest and keeps it from being released.
inline constexpr Bytes kArenaGrain = kMiB * 2;

// What a group takes in an arena, and what an arena takes from PyTorch's allocator.
Bytes slot_size(Bytes bytes);
Bytes arena_size(Bytes bytes);

// Whether the pass can run in the buffer. In an arena, this sets the offsets.
bool fit_uses(std::vector<Use>& uses, Bytes buffer, bool arena, std::int32_t period = 1);
Bytes least_buffer_for(std::vector<std::vector<Use>> passes, bool arena, std::int32_t period = 1);

// The streamed groups that are on the device or on their way.
class Ring {
 public:
  Ring(Bytes capacity, bool arena) : room_(capacity), arena_(arena) {}

  [[nodiscard]] bool has_room(const Use& use) const {
    const Stay wanted = stay_of(use);
    return use.bytes <= room_ && std::ranges::none_of(live_, [&](const Stay& other) {
             return other.name == wanted.name || (other.start < wanted.end && wanted.start < other.end);
           });
  }
  void take(const Use& use) {
    live_.push_back(stay_of(use));
    room_ -= use.bytes;
  }
  void give_back(const Use& use) {
    live_.erase(std::ranges::find(live_, stay_of(use).name, &Stay::name));
    room_ += use.bytes;
  }

 private:
  struct Stay {
    std::int64_t name = 0;  // the group and the occurrence, which share one buffer in every pass
    Bytes start;            // empty outside an arena
    Bytes end;
  };

  [[nodiscard]] Stay stay_of(const Use& use) const {
    return {std::int64_t{use.occurrence} << 32 | use.group, use.offset,
            arena_ ? use.offset + use.bytes : use.offset};
  }

  std::vector<Stay> live_;
  Bytes room_;
  bool arena_;
};

}  // namespace offsim::planning
