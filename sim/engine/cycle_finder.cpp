#include "offsim/sim/engine/cycle_finder.hpp"

#include <algorithm>
#include <bit>
#include <utility>

namespace offsim {
namespace {

constexpr std::size_t kRecentCheckpoints = 8;
// Describing this many numbers of a state takes about as long as simulating one operation.
constexpr std::size_t kNumbersPerOperation = 4;

}  // namespace

CycleFinder::CycleFinder(const std::vector<Repeat>& repeats) {
  for (const Repeat& repeat : repeats) bodies_.insert(bodies_.end(), repeat.times, repeat.body);
}

bool CycleFinder::wants_checkpoint(std::size_t passes_done, std::size_t operations) {
  operations_ += operations + 1;
  if (recent_.empty()) return passes_done + 2 <= bodies_.size();
  return passes_done < bodies_.size() && operations_ * kNumbersPerOperation >= recent_.back().state.size();
}

std::optional<Cycle> CycleFinder::add(std::size_t passes_done, const RunProgress& progress,
                                      std::vector<std::int64_t> state) {
  Checkpoint latest{passes_done, progress, std::move(state)};
  Cycle longest;
  const auto consider = [&](const Checkpoint& earlier) {
    const Cycle cycle = cycle_between(earlier, latest);
    if (cycle.skipped_passes() > longest.skipped_passes()) longest = cycle;
  };
  std::ranges::for_each(recent_, consider);
  if (anchor_) consider(*anchor_);

  operations_ = 0;
  recent_.push_back(std::move(latest));
  if (recent_.size() > kRecentCheckpoints) {
    if (std::has_single_bit(++dropped_)) anchor_ = std::move(recent_.front());
    recent_.pop_front();
  }
  return longest.turns > 0 ? std::optional(longest) : std::nullopt;
}

Cycle CycleFinder::cycle_between(const Checkpoint& earlier, const Checkpoint& later) const {
  const RunProgress& from = earlier.progress;
  const RunProgress& to = later.progress;
  if (earlier.state != later.state) return {};
  // A host that runs ahead of the device must have held nothing up, and must not be losing its lead.
  const bool runs_ahead = to.host < to.floor;
  if (runs_ahead && (to.host >= from.floor || to.host - from.host > to.floor - from.floor)) return {};

  const auto now = bodies_.begin() + static_cast<std::ptrdiff_t>(later.passes_done);
  const auto passes = static_cast<std::int64_t>(later.passes_done - earlier.passes_done);
  const auto repeating = std::mismatch(now, bodies_.end(), now - passes).first - now;
  return {from, to, passes, repeating / passes};
}

}  // namespace offsim
