#include "offsim/sim/plan/candidates.hpp"

#include "offsim/core/progress.hpp"

namespace offsim::planning {

Candidates::Candidates(const Profile& profile, const Allowance& allowance, const Machine& machine)
    : profile_(profile), allowance_(allowance), machine_(machine) {
  const Supply supply =
      supply_of(machine, allowance.host, allowance.host.pinned != Bytes(0) || allowance.ring);
  const auto least_pass = [&](Bytes present) {
    const double absent = 1 - present.real() / std::max(profile.footprint.real(), 1.0);
    return std::max(profile.pass_time, supply.nanoseconds_for(absent * profile.pass_bytes));
  };
  floor_ = static_cast<double>(profile.stages) * least_pass(allowance.lasting) +
           static_cast<double>(profile.calls - profile.stages) * least_pass(allowance.device);
}

std::optional<Estimate> Candidates::consider(const Layout& layout) {
  check_interrupt();
  const std::optional<Grouping> grouping = group_items(profile_, layout, allowance_);
  const std::optional<Estimate> found = grouping ? estimate(profile_, *grouping, machine_) : std::nullopt;
  if (found && (!best_ || found->beats(*best_))) {
    if (!runs_other_passes(profile_, *grouping)) return std::nullopt;
    best_ = found;
    best_layout_ = layout;
  }
  return found;
}

bool Candidates::is_settled() const {
  constexpr double kNegligible = 1e-3;
  return profile_.items.size() > kFewItems && is_within(kNegligible);
}

}  // namespace offsim::planning
