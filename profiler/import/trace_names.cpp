#include "offsim/profiler/import/trace_names.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "offsim/core/nsight_schema.hpp"
#include "offsim/core/spans.hpp"

namespace offsim::recorded {
namespace {

bool is_operator_name(std::string_view text) {
  constexpr std::array kNamespaces{"aten::", "autograd::", "c10d::", "prim::", "prims::", "torch::"};
  return std::ranges::any_of(kNamespaces, [&](const char* prefix) { return text.starts_with(prefix); });
}

Memory memory_named(std::string_view word) {
  if (word.starts_with("Pageable")) return Memory::Pageable;
  if (word.starts_with("Pinned")) return Memory::Pinned;
  if (word.starts_with("Device") || word.starts_with("Array")) return Memory::Device;
  return word.starts_with("Managed") ? Memory::Managed : Memory::Unknown;
}

}  // namespace

RangeName parse_range_name(std::string_view text, std::string_view domain, RangeRole role) {
  if (const auto kind = kind_of_domain(domain)) {
    if (kind == SpanKind::Pass) return {text, {}, RangeRole::Step};
    if (kind == SpanKind::Operator) return {text, {}, RangeRole::Operator};
    return {text, domain, RangeRole::Exported};
  }
  if (text.starts_with(kModulePrefix)) return {text.substr(kModulePrefix.size()), domain, RangeRole::Module};
  const std::size_t sequence = text.find(", seq = ");  // only autograd's operators have one
  text = text.substr(0, std::min({sequence, text.find(", op_id = "), text.find(", sizes = ")}));
  if (text.starts_with("ProfilerStep#")) return {text, domain, RangeRole::Step};
  const bool is_backward =
      sequence != std::string_view::npos && text.find("Backward") != std::string_view::npos;
  return {text, domain, is_backward || is_operator_name(text) ? RangeRole::Operator : role};
}

std::string_view plain_call_name(std::string_view function) {
  for (;;) {
    const std::size_t mark = function.rfind('_');
    if (mark == std::string_view::npos) return function;
    const std::string_view suffix = function.substr(mark + 1);
    const bool is_version = suffix.size() > 1 && suffix[0] == 'v' &&
                            suffix.find_first_not_of("0123456789", 1) == std::string_view::npos;
    if (!is_version && suffix != "ptsz" && suffix != "ptds" && suffix != "spt") return function;
    function = function.substr(0, mark);
  }
}

std::optional<SyncKind> sync_kind_of_call(std::string_view function) {
  if (!function.starts_with("cu") && !function.starts_with("hip")) return std::nullopt;
  if (function.ends_with("StreamWaitEvent")) return SyncKind::StreamWaitsForEvent;
  if (function.ends_with("EventSynchronize")) return SyncKind::HostWaitsForEvent;
  if (function.ends_with("StreamSynchronize")) return SyncKind::HostWaitsForStream;
  if (function.ends_with("DeviceSynchronize") || function.ends_with("CtxSynchronize") ||
      function.ends_with("ThreadSynchronize")) {
    return SyncKind::HostWaitsForDevice;
  }
  return std::nullopt;
}

void parse_copy_name(std::string_view text, Copy& copy) {
  constexpr std::array<std::pair<std::string_view, Direction>, 14> kDirections{
      {{"HtoD", Direction::HostToDevice},
       {"DtoH", Direction::DeviceToHost},
       {"DtoD", Direction::DeviceToDevice},
       {"HtoH", Direction::HostToHost},
       {"PtoP", Direction::Peer},
       {"HtoA", Direction::HostToDevice},
       {"AtoH", Direction::DeviceToHost},
       {"AtoA", Direction::DeviceToDevice},
       {"AtoD", Direction::DeviceToDevice},
       {"DtoA", Direction::DeviceToDevice},
       // Older ROCm releases spell them out.
       {"HostToDevice", Direction::HostToDevice},
       {"DeviceToHost", Direction::DeviceToHost},
       {"DeviceToDevice", Direction::DeviceToDevice},
       {"HostToHost", Direction::HostToHost}}};
  const std::size_t open = text.find('(');
  for (const auto& [word, direction] : kDirections) {
    if (text.substr(0, open).find(word) != std::string_view::npos) copy.direction = direction;
  }
  const std::size_t arrow = text.find(" -> ", open);
  if (arrow == std::string_view::npos) return;
  copy.from = memory_named(text.substr(open + 1));
  copy.to = memory_named(text.substr(arrow + 4));
}

Direction direction_of_kind(std::int64_t kind) {
  switch (kind) {
    case nsight::kHostToDevice:
    case 3:
    case 11:
      return Direction::HostToDevice;
    case nsight::kDeviceToHost:
    case 4:
    case 12:
      return Direction::DeviceToHost;
    case nsight::kDeviceToDevice:
    case 5:
    case 6:
    case 7:
    case 13:
      return Direction::DeviceToDevice;
    case nsight::kHostToHost:
      return Direction::HostToHost;
    case nsight::kPeerToPeer:
      return Direction::Peer;
    default:
      return Direction::Unknown;
  }
}

Memory memory_of_kind(std::optional<std::int64_t> kind) {
  switch (kind.value_or(nsight::kUnknownMemory)) {
    case nsight::kPageable:
      return Memory::Pageable;
    case nsight::kPinned:
      return Memory::Pinned;
    case nsight::kDeviceMemory:
    case 3:
    case 5:
      return Memory::Device;
    case 4:
    case 6:
      return Memory::Managed;
    default:
      return Memory::Unknown;
  }
}

}  // namespace offsim::recorded
