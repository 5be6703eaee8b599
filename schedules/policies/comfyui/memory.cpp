#include "offsim/schedules/policies/comfyui/memory.hpp"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <tuple>
#include <utility>

#include "offsim/schedules/loading.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/comfyui/activations.hpp"

namespace offsim::comfyui {
namespace {

// From ComfyUI's model_management.py and model_patcher.py.
constexpr Bytes kLeastWorkingMemory{858'993'459};  // 0.8 GiB
constexpr Bytes kDefaultReserve = kMiB * 400;
constexpr double kRoomForAModel = 1.1;  // of its weights, when others are unloaded for it
constexpr Bytes kSmallOperator = kKiB * 64;
constexpr Bytes kAlwaysLoaded = kKiB * 16;  // under dynamic VRAM, an operator up to this size
// Pinning leaves half of main.py's headroom free, which is a tenth of the RAM within these bounds.
constexpr double kShareLeftByPinning = 0.05;
constexpr Bytes kLeastLeftByPinning = kGiB;
constexpr Bytes kMostLeftByPinning = kGiB * 5;

// From comfy-aimdo's model-vbar.c and vrambuf.c.
constexpr Bytes kWeightPage = kMiB * 32;
constexpr Bytes kCastBufferGrain = kMiB * 16;

Bytes in_whole(Bytes bytes, Bytes grain) {
  return grain * ((bytes.count() + grain.count() - 1) / grain.count());
}

Bytes reserve_of(const Options& options) {
  const bool is_given = options.has("reserve_vram");
  if (!is_dynamic(options)) return is_given ? options.size("reserve_vram") : kDefaultReserve;
  return std::max(kHeadroom, is_given ? options.size("reserve_vram") : Bytes(0));
}

struct MemoryNeeds {
  std::optional<Bytes> weights;
  Bytes activations;
  Bytes estimate;  // of those, by ComfyUI
  Rework rework;
};

// Dynamic VRAM gives way to whatever the activations take. Without it the estimate decides, but that is made
// for ComfyUI's own code of the model, so it is raised where the recorded code needs more.
MemoryNeeds needs_of(const Workload& workload, ComponentId component, const Options& options) {
  const bool has_bf16 = !options.has("compute_capability");
  const Bytes recorded = peak_activations(workload, component);
  MemoryNeeds needs;
  Bytes working;
  const auto run_as = [&](Rework rework) {
    needs.rework = std::move(rework);
    needs.activations = Bytes::rounded(recorded.real() * needs.rework.activation_share());
    working = needs.activations + largest_workspace(workload, component, needs.rework);
  };
  run_as(has_bf16 ? Rework() : for_gpu_without_bf16(workload, component));
  needs.estimate = estimated_activations(workload, component) * (needs.rework.type == "float32" ? 2 : 1);
  if (options.flag("novram")) needs.weights = Bytes(0);
  if (!options.has("vram")) return needs;
  const Bytes most = options.size("vram") - kHeadroom;
  if (working > most) run_as(one_image_at_a_time(workload, component, needs.rework, has_bf16));
  if (working > most) run_as(in_tiles(workload, component, needs.rework));
  if (!is_dynamic(options)) working = std::max({working, kLeastWorkingMemory, needs.estimate});
  if (!needs.weights)
    needs.weights = std::max(Bytes(0), options.size("vram") - reserve_of(options) - working);
  return needs;
}

std::vector<std::size_t> called_operators(const Workload& workload, ComponentId component,
                                          const Division& operators) {
  Table<ModuleId, std::optional<std::size_t>> uncalled(workload.modules.size());
  for (std::size_t unit = 0; unit < operators.units.size(); ++unit) {
    if (!operators.units[unit].tensors.empty()) uncalled[operators.units[unit].modules.front()] = unit;
  }
  std::vector<std::size_t> called;
  for (const PassId pass : passes_of(workload, component)) {
    for (const Step& each : workload.passes[pass].steps) {
      const auto* enter = std::get_if<step::Enter>(&each);
      if (enter != nullptr && uncalled[enter->module])
        called.push_back(*std::exchange(uncalled[enter->module], std::nullopt));
    }
  }
  return called;
}

// Buffers and the smallest operators are loaded with the model.
Division with_addresses(const Workload& workload, Division operators) {
  Table<TensorId, bool> is_small(workload.tensors.size(), false);
  for (const Unit& unit : operators.units) {
    for (const TensorId tensor : unit.tensors) is_small[tensor] = unit.bytes <= kAlwaysLoaded;
  }
  return without(workload, without_buffers(workload, std::move(operators)),
                 [&](TensorId tensor) { return is_small[tensor]; });
}

// One component's own choice, before the others are considered.
class ComponentMemory {
 public:
  ComponentMemory(const Workload& workload, ComponentId component, const Options& options)
      : workload_(workload),
        needs_(needs_of(workload, component, options)),
        streams_(options.count("async_offload")),
        is_dynamic_(comfyui::is_dynamic(options)) {
    layout.operators = divide(workload, component, weighted_leaves(workload, component));
    if (is_dynamic_) layout.operators = with_addresses(workload, std::move(layout.operators));
    layout.activations = needs_.activations;
    layout.rework = needs_.rework;
    layout.is_mapped = is_dynamic_ && has_checkpoint(workload) &&
                       !is_quantized_while_loading(workload.components[component]);
    layout.streamed = called_operators(workload, component, layout.operators);
    is_dynamic_ ? fill_pages() : load_by_estimate();
    std::vector<bool> stays(layout.operators.units.size());
    for (const std::size_t unit : layout.resident) stays[unit] = true;
    std::erase_if(layout.streamed, [&](std::size_t unit) { return stays[unit]; });
    resident_bytes = layout.operators.rest.bytes + bytes_of(layout.resident);
    streamed_bytes = bytes_of(layout.streamed);
  }

  // What other components may hold on the device meanwhile.
  [[nodiscard]] std::optional<Bytes> room_for_others() const {
    if (!needs_.weights) return std::nullopt;
    if (is_dynamic_) return streamed_bytes > Bytes(0) ? Bytes(0) : *needs_.weights - resident_bytes;
    // It makes room for twice the batch, in case it can run both halves of guidance at once.
    return *needs_.weights - needs_.estimate -
           Bytes::rounded(kRoomForAModel * all_bytes(layout.operators).real());
  }

  [[nodiscard]] bool is_dynamic() const { return is_dynamic_; }

  Layout layout;
  Bytes resident_bytes;
  Bytes streamed_bytes;

 private:
  [[nodiscard]] Bytes bytes(std::size_t unit) const { return layout.operators.units[unit].bytes; }

  [[nodiscard]] Bytes bytes_of(const std::vector<std::size_t>& units) const {
    Bytes sum;
    for (const std::size_t unit : units) sum += bytes(unit);
    return sum;
  }

  [[nodiscard]] const std::string& name(std::size_t unit) const {
    return workload_.modules[layout.operators.units[unit].modules.front()].name;
  }

  // A narrow weight also needs room for its cast.
  [[nodiscard]] Bytes bytes_in_use(std::size_t unit) const {
    Bytes sum = bytes(unit);
    for (const TensorId id : layout.operators.units[unit].tensors) {
      const Tensor& tensor = workload_.tensors[id];
      if (tensor.dtype.starts_with("float8")) sum += Bytes(tensor.elements) * 2;
    }
    return sum;
  }

  // Operators lie in address order: the small ones, and then by falling size. Under pressure pages go from
  // the top and are not mapped again, so what stays is the longest run from the bottom that fits.
  void fill_pages() {
    std::vector<std::size_t> order = layout.streamed;
    std::ranges::sort(order, {}, [&](std::size_t unit) {
      const Bytes size = bytes_in_use(unit);
      return std::tuple(size >= kSmallOperator, -size.count(), std::string_view(name(unit)));
    });
    Bytes staying = bytes_of(order);
    while (needs_.weights && !order.empty()) {
      const Bytes buffers = layout.cast_buffer * std::max<std::int64_t>(streams_, 1);
      if (layout.operators.rest.bytes + in_whole(staying, kWeightPage) + buffers <= *needs_.weights) break;
      layout.cast_buffer = std::max(layout.cast_buffer, in_whole(bytes(order.back()), kCastBufferGrain));
      staying -= bytes(order.back());
      order.pop_back();
    }
    layout.resident = std::move(order);
  }

  // Largest first, an operator stays if that leaves room to stream it and the next few.
  void load_by_estimate() {
    std::vector<std::size_t> order(layout.operators.units.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, std::greater(), [&](std::size_t unit) {
      return std::tuple(bytes_in_use(unit), std::string_view(name(unit)));
    });
    const bool whole = !needs_.weights || all_bytes(layout.operators) < *needs_.weights;
    Bytes loaded = layout.operators.rest.bytes;
    Bytes buffer;
    for (auto unit = order.begin(); unit != order.end(); ++unit) {
      Bytes needed = bytes_in_use(*unit);
      for (auto next = unit + 1; next != order.end() && next - unit <= streams_; ++next)
        needed += bytes(*next);
      needed = std::max(needed, buffer);
      if (whole || loaded + bytes(*unit) + needed < *needs_.weights) {
        loaded += bytes(*unit);
        layout.resident.push_back(*unit);
      } else {
        buffer = needed;
      }
    }
  }

  const Workload& workload_;
  const MemoryNeeds needs_;
  const std::int64_t streams_;
  const bool is_dynamic_;
};

// A component's claim on one kind of memory during its turn.
struct Claim {
  Bytes holds;
  std::optional<Bytes> others_may_hold;
};

// A turn takes only as much as it needs from the others, and first from the one that ran longest ago.
std::vector<Bytes> kept_after_turns(const Workload& workload, ComponentId component,
                                    const Table<ComponentId, Claim>& claims) {
  std::vector<Bytes> kept;
  Table<ComponentId, Bytes> held(claims.size());
  std::vector<ComponentId> oldest_first;
  for (const Stage& stage : workload.stages) {
    if (!oldest_first.empty() && oldest_first.back() == stage.component) continue;
    const Claim& claim = claims[stage.component];
    std::erase(oldest_first, stage.component);
    if (claim.others_may_hold) {
      Bytes room = std::max(Bytes(0), *claim.others_may_hold);
      for (const ComponentId other : std::views::reverse(oldest_first)) {
        held[other] = std::min(held[other], room);
        room -= held[other];
      }
    }
    oldest_first.push_back(stage.component);
    held[stage.component] = claim.holds;
    if (stage.component == component) kept.emplace_back();
    if (!kept.empty()) kept.back() = held[component];
  }
  return kept;
}

// Copies are registered in place and for good, in the order of the components. Mapped weights are copied into
// the RAM that those leave.
void share_pinned_memory(const Workload& workload, ComponentId component, Bytes pinnable,
                         Table<ComponentId, ComponentMemory>& all) {
  Layout& layout = all[component].layout;
  // Staging buffers come from PyTorch's cache here, in sizes that double up to the largest operator's.
  Bytes staging;
  for (const ComponentMemory& each : all) {
    if (each.is_dynamic()) staging = std::max(staging, largest_unit(each.layout.operators) * 4);
  }
  Bytes unregistered = std::max(Bytes(0), pinnable - staging);
  Bytes spare_ram = unregistered - std::clamp(Bytes::rounded(kShareLeftByPinning * pinnable.real()),
                                              kLeastLeftByPinning, kMostLeftByPinning);
  Bytes wanted;
  for (const ComponentId id : all.ids()) {
    if (all[id].layout.is_mapped) {
      wanted += all[id].streamed_bytes;
      continue;
    }
    if (id == component) layout.pin_limit = unregistered;
    unregistered -= std::min(unregistered, all[id].streamed_bytes);
    spare_ram -= all_bytes(all[id].layout.operators);
  }
  if (!layout.is_mapped) return;
  const Bytes limit = layout.pin_limit.emplace(std::max(Bytes(0), spare_ram));
  layout.keeps_pins = wanted <= limit || wanted == all[component].streamed_bytes;
  Table<ComponentId, Claim> claims;
  for (const ComponentMemory& each : all) {
    const Bytes holds = each.layout.is_mapped ? std::min(each.streamed_bytes, limit) : Bytes(0);
    claims.add({holds, limit - holds});
  }
  layout.pinned_kept = kept_after_turns(workload, component, claims);
}

}  // namespace

bool is_dynamic(const Options& options) {
  return !options.flag("disable_dynamic_vram") && !options.flag("novram") && !options.flag("highvram");
}

std::optional<Bytes> weight_room(const Workload& workload, ComponentId component, const Options& options) {
  return needs_of(workload, component, options).weights;
}

Layout lay_out(const Workload& workload, ComponentId component, const Options& options) {
  Table<ComponentId, ComponentMemory> all;
  Table<ComponentId, Claim> claims;
  all.reserve(workload.components.size());
  for (const ComponentId id : workload.components.ids()) {
    const ComponentMemory& chosen = all.emplace_back(workload, id, options);
    claims.add({chosen.resident_bytes, chosen.room_for_others()});
  }
  Layout& layout = all[component].layout;
  layout.device_kept = kept_after_turns(workload, component, claims);
  if (options.flag("disable_pinned_memory")) {
    layout.pin_limit = Bytes(0);
  } else if (options.has("pinnable")) {
    share_pinned_memory(workload, component, options.size("pinnable"), all);
  }
  return std::move(layout);
}

}  // namespace offsim::comfyui
