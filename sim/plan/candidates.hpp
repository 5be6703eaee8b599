#pragma once

#include <optional>

#include "offsim/sim/plan/layout.hpp"

namespace offsim::planning {

// Estimates layouts of one component, and keeps the fastest.
class Candidates {
 public:
  Candidates(const Profile& profile, const Allowance& allowance, const Machine& machine);

  // None if the layout does not fit.
  std::optional<Estimate> consider(const Layout& layout);

  [[nodiscard]] const Profile& profile() const { return profile_; }
  [[nodiscard]] const Allowance& allowance() const { return allowance_; }
  [[nodiscard]] const std::optional<Estimate>& best() const { return best_; }
  [[nodiscard]] const Layout& best_layout() const { return best_layout_; }

  // Whether the best is within this share of the time that the kernels or the missing bytes take.
  [[nodiscard]] bool is_within(double share) const { return best_ && best_->time <= (1 + share) * floor_; }
  // Whether a large model has so little to gain that more search is not worth its time.
  [[nodiscard]] bool is_settled() const;

 private:
  const Profile& profile_;
  const Allowance& allowance_;
  const Machine& machine_;
  double floor_ = 0;
  std::optional<Estimate> best_;
  Layout best_layout_;
};

}  // namespace offsim::planning
