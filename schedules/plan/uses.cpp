#include "offsim/schedules/plan/uses.hpp"

#include <algorithm>

#include "offsim/workloads/compile/compilation.hpp"

namespace offsim::planning {
namespace {

constexpr Bytes kSlotGrain{512};  // PyTorch's allocator aligns blocks to this

Bytes rounded_up(Bytes bytes, Bytes grain) {
  return grain * ((bytes + grain - Bytes(1)).count() / grain.count());
}

// The most bytes that are needed or held at once.
Bytes most_in_phase(const std::vector<Use>& uses, bool arena, Phase phase) {
  const auto size_of = [&](const Use& use) { return arena ? slot_size(use.bytes) : use.bytes; };
  Bytes held;
  for (const Use& use : uses) held += phase.inherits(use) ? size_of(use) : Bytes();
  std::vector<const Use*> open;
  Bytes most;
  for (const Use& use : uses) {
    if (use.kept) continue;
    const auto is_over = [&](const Use* other) { return other->release <= use.need; };
    for (const Use* other : open)
      held -= is_over(other) && !phase.passes_on(*other) ? size_of(*other) : Bytes();
    std::erase_if(open, is_over);
    open.push_back(&use);
    if (!phase.inherits(use)) held += size_of(use);
    most = std::max(most, held);
  }
  return most;
}

Bytes most_at_once(const std::vector<Use>& uses, bool arena, std::int32_t period) {
  Bytes most;
  for (std::int32_t pass = 1; pass <= period; ++pass)
    most = std::max(most, most_in_phase(uses, arena, Phase(pass, period, false)));
  return most;
}

// The lowest offset from `start` that is clear of the open uses.
Bytes clear_offset(Bytes start, Bytes size, const std::vector<const Use*>& open) {
  for (bool moved = true; moved;) {
    moved = false;
    for (const Use* other : open) {
      const Bytes end = other->offset + slot_size(other->bytes);
      if (other->offset >= start + size || end <= start) continue;
      start = end;
      moved = true;
    }
  }
  return start;
}

// Uses follow each other round the buffer, from its start in every pass, so that their addresses are fixed.
bool place_in_laps(std::vector<Use>& uses, Bytes buffer) {
  std::vector<const Use*> open;
  Bytes head;
  Use* latest = nullptr;
  bool latest_is_alone = false;  // no other is needed along with it
  std::size_t last_lap = 0;
  bool last_lap_is_free = false;  // nothing from an earlier lap is needed along with it
  for (Use& use : uses) {
    if (use.kept) continue;
    std::erase_if(open, [&](const Use* other) { return other->release <= use.need; });
    const Bytes size = slot_size(use.bytes);
    use.offset = clear_offset(head, size, open);
    if (use.offset + size > buffer) {
      use.offset = clear_offset(Bytes(), size, open);
      if (use.offset + size > buffer) return false;
      // The lap's last use moves into the waste behind it, if this one then need not wait for it.
      if (open.empty() && latest != nullptr && latest->offset > Bytes(0) && latest->offset < size &&
          size + slot_size(latest->bytes) <= buffer && latest_is_alone)
        latest->offset = size;
      last_lap = &use - uses.data();
      last_lap_is_free = open.empty();
    }
    head = use.offset + size;
    latest = &use;
    latest_is_alone = open.empty();
    open.push_back(&use);
  }
  if (!last_lap_is_free) return true;
  // A short last lap goes in the middle, where it holds up the next pass's first uploads least.
  const Bytes shift = kSlotGrain * ((buffer - head).count() / 2 / kSlotGrain.count());
  for (std::size_t index = last_lap; index < uses.size(); ++index) {
    if (!uses[index].kept) uses[index].offset += shift;
  }
  return true;
}

}  // namespace

bool Markers::take(const Step& step) {
  if (const auto* entry = std::get_if<step::Enter>(&step)) return enter(entry->module);
  const auto* end = std::get_if<step::Exit>(&step);
  return end != nullptr && exit(end->module);
}

bool Markers::is_compiled_block(ModuleId module) const {
  const Compilation* compilation = workload_.compilation.get();
  return compilation != nullptr && compilation->settings.mode == CompileMode::Regional &&
         compilation->regions.contains(module);
}

PassReadings readings_of(const Workload& workload, const Pass& pass) {
  PassReadings found;
  Markers markers(workload);
  for (const Step& each : pass.steps) {
    if (markers.take(each)) {
      ++found.markers;
    } else if (const auto* run = std::get_if<step::Run>(&each)) {
      for (const TensorId tensor : run->reads) found.readings.push_back({found.markers, tensor.index});
    }
  }
  return found;
}

std::vector<TensorId> read_outside_modules(const Workload& workload, ComponentId component) {
  std::vector<TensorId> tensors;
  for (const PassId pass : every_pass_of(workload, component)) {
    const PassReadings found = readings_of(workload, workload.passes[pass]);
    for (const Reading& reading : found.readings) {
      if (reading.gap == 0 || reading.gap == found.markers) tensors.emplace_back(reading.item);
    }
  }
  return tensors;
}

std::vector<Use> find_uses(std::span<const Reading> readings, std::span<const std::int32_t> group_of,
                           std::span<const SizedGroup> groups) {
  std::vector<Use> uses;
  uses.reserve(groups.size());
  std::vector<std::int32_t> latest(groups.size(), -1);
  std::int32_t newest_streamed = -1;
  for (const Reading& reading : readings) {
    const std::int32_t group = group_of[reading.item];
    const SizedGroup& sized = groups[group];
    if (sized.keep == Keep::Run) continue;
    std::int32_t& index = latest[group];
    const bool goes_on = index >= 0 && (sized.keep != Keep::Use || index == newest_streamed ||
                                        uses[index].release == reading.gap);
    if (goes_on) {
      uses[index].release = reading.gap;
      continue;
    }
    uses.push_back({.group = group,
                    .occurrence = index < 0 ? 0 : uses[index].occurrence + 1,
                    .need = reading.gap - 1,
                    .release = reading.gap,
                    .bytes = sized.bytes,
                    .kept = sized.keep == Keep::Stage,
                    .stays = sized.stays});
    index = static_cast<std::int32_t>(uses.size()) - 1;
    if (sized.keep != Keep::Stage) newest_streamed = index;
  }
  return uses;
}

std::vector<Use> with_forecast(const std::vector<Use>& uses, const std::vector<Use>& fullest,
                               std::int32_t markers) {
  std::vector<Use> merged;
  auto expected = fullest.begin();
  const auto skip_to = [&](auto end, std::int32_t marker) {
    for (; expected != end; ++expected) {
      Use& skipped = merged.emplace_back(*expected);
      skipped.need = skipped.release = marker;
      skipped.forecast = Forecast::Skipped;
    }
  };
  for (const Use& use : uses) {
    const auto match = std::ranges::find(expected, fullest.end(), use.group, &Use::group);
    if (match != fullest.end()) skip_to(match, use.need);
    merged.push_back(use);
    if (match == fullest.end()) {
      merged.back().forecast = Forecast::Unforeseen;
    } else {
      ++expected;
    }
  }
  if (markers > 0) skip_to(fullest.end(), markers - 1);
  return merged;
}

Bytes slot_size(Bytes bytes) { return rounded_up(bytes, kSlotGrain); }
Bytes arena_size(Bytes bytes) { return bytes <= kMiB ? bytes : rounded_up(bytes, kArenaGrain); }

bool fit_uses(std::vector<Use>& uses, Bytes buffer, bool arena, std::int32_t period) {
  return arena ? place_in_laps(uses, buffer) : most_at_once(uses, false, period) <= buffer;
}

Bytes least_buffer_for(std::vector<std::vector<Use>> passes, bool arena, std::int32_t period) {
  constexpr std::int64_t kGrowthSteps = 32;
  Bytes buffer;
  for (const std::vector<Use>& uses : passes) buffer = std::max(buffer, most_at_once(uses, arena, period));
  // Groups that are needed together can leave holes between them.
  while (!std::ranges::all_of(passes,
                              [&](std::vector<Use>& uses) { return fit_uses(uses, buffer, arena, period); }))
    buffer += slot_size(Bytes(buffer.count() / kGrowthSteps + 1));
  return buffer;
}

}  // namespace offsim::planning
