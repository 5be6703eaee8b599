#include "offsim/replay/calibration/room.hpp"

#include <fmt/format.h>

#include <vector>

#include "offsim/replay/calibration/probes.hpp"

namespace offsim {
namespace {

// From 256 MiB to 4 MiB. Shorter copies do not reach the link's rate.
constexpr int kMostHalvings = 6;

// How many blocks of `bytes`, up to `most`, the back end gives at once.
std::int64_t blocks_given(Backend& backend, Memory memory, Bytes bytes, std::int64_t most) {
  std::vector<std::byte*> blocks;
  try {
    while (std::ssize(blocks) < most) blocks.push_back(backend.allocate(memory, bytes));
  } catch (const AllocationRefused&) {
    most = std::ssize(blocks);
  }
  for (std::byte* block : blocks) backend.release(memory, block, bytes);
  backend.trim();
  return most;
}

// What is short for a block of each kind of memory, and what to do about it.
std::optional<std::string_view> shortage(Backend& backend, Bytes block, std::optional<Bytes> ram) {
  if (ram && block * 2 > *ram) return "RAM; close other programs, or raise the container's limit";
  // Under Windows an allocation beyond the capacity succeeds, in host memory.
  if (block > backend.device_capacity().value_or(block) ||
      blocks_given(backend, Memory::Device, block, 1) == 0)
    return "device memory; close other programs that use the GPU";
  if (blocks_given(backend, Memory::Pinned, block, 1) == 0)
    return "pinned memory; close other programs that pin memory";
  return std::nullopt;
}

}  // namespace

std::optional<Bytes> find_pinned_limit(Backend& backend, Bytes step, Bytes most) {
  const std::int64_t wanted = most.count() / step.count();
  const std::int64_t given = blocks_given(backend, Memory::Pinned, step, wanted);
  if (given == wanted) return std::nullopt;
  return step * given;
}

Bytes fitting_copy(Backend& backend, Bytes largest, std::optional<Bytes> ram) {
  for (int halvings = 0;; ++halvings) {
    const Bytes copy(largest.count() >> halvings);
    const Bytes block = LinkProbe::block_for(copy);
    const std::optional<std::string_view> lacking = shortage(backend, block, ram);
    if (!lacking) return copy;
    if (halvings == kMostHalvings)
      throw Unavailable(fmt::format("calibrating needs blocks of {} in {}", format_bytes(block), *lacking));
  }
}

}  // namespace offsim
