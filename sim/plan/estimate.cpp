#include <array>

#include "offsim/sim/plan/layout.hpp"

namespace offsim::planning {
namespace {

constexpr double kNanosecondsPerSecond = 1e9;

// The timing of lower_plan.cpp's Runner, for one stage.
class StageEstimate {
 public:
  StageEstimate(const Grouping& grouping, const Machine& machine)
      : grouping_(grouping),
        machine_(machine),
        event_(kNanosecondsPerSecond * machine.event_cost.value),
        tensor_(kNanosecondsPerSecond * machine.hook_tensor_cost.value),
        ring_(grouping.buffer, grouping.arena),
        kept_(grouping.sized.size(), KeptState::Away) {}

  Estimate run_pass(const PassProfile& pass, const std::vector<Use>& uses, const std::vector<Use>& next) {
    const double start = end_;
    const auto markers = static_cast<std::int32_t>(pass.stretches.size()) - 1;
    std::size_t needed = 0;
    for (std::int32_t marker = 0; marker < markers; ++marker) {
      clocks_ = pass.stretches[marker].after(clocks_);
      const bool released = marker == next_release_;
      if (released) release(marker);
      std::size_t due = needed;
      while (due < uses.size() && uses[due].need == marker) ++due;
      if (marker == 0 || released || due > needed) issue(uses, next, due);
      for (bool hooked = false; needed < due; ++needed) hand_over(uses[needed], hooked);
    }
    clocks_ = pass.stretches.back().after(clocks_);
    issued_ -= uses.size();
    end_ = std::max(clocks_.host, clocks_.compute);
    return {end_ - start, std::exchange(uploaded_, 0)};
  }

 private:
  static constexpr std::int32_t kNoRelease = std::numeric_limits<std::int32_t>::max();

  void issue(const std::vector<Use>& uses, const std::vector<Use>& next, std::size_t due) {
    for (; issued_ < uses.size() + next.size(); ++issued_) {
      const Use& use = issued_ < uses.size() ? uses[issued_] : next[issued_ - uses.size()];
      if (use.kept && kept_[use.group] != KeptState::Away) continue;
      if (grouping_.depth && issued_ >= due + static_cast<std::size_t>(*grouping_.depth)) return;
      if (use.kept) {
        kept_[use.group] = KeptState::Issued;
      } else if (ring_.has_room(use)) {
        ring_.take(use);
      } else {
        return;
      }
      upload(use);
    }
  }

  void upload(const Use& use) {
    if (std::exchange(must_wait_, false) || grouping_.depth) {
      clocks_.host += 2 * event_;
      link_ = std::max(link_, clocks_.compute);
    }
    const Home home = grouping_.homes[use.group];
    const bool staged = home != Home::Pinned && grouping_.staging;
    const bool pageable = home != Home::Pinned && !staged;
    const double bytes = use.bytes.real();
    double host_seconds = machine_.copy_call_cost.value;
    if (staged) {
      clocks_.host = std::max(clocks_.host, staged_[0]);
      host_seconds += machine_.sync_cost.value;
    }
    if (home == Home::Disk) {
      host_seconds += seconds_at(machine_.disk_read_rate, bytes);
    } else if (staged) {
      host_seconds += seconds_at(machine_.host_copy_rate, bytes);
    }
    clocks_.host += kNanosecondsPerSecond * host_seconds;
    const Figure& rate = pageable ? machine_.pageable_upload_rate : machine_.pinned_upload_rate;
    link_ = std::max(link_, clocks_.host) +
            kNanosecondsPerSecond * (machine_.copy_latency.value + seconds_at(rate, bytes));
    if (pageable) clocks_.host = link_;
    clocks_.host += staged ? 2 * event_ : event_;
    if (staged) staged_ = {staged_[1], link_};
    arrivals_.push_back(link_);
    uploaded_ += bytes;
  }

  void hand_over(const Use& use, bool& hooked) {
    if (!use.kept) {
      in_use_.push_back(&use);
      next_release_ = std::min(next_release_, use.release);
    } else if (std::exchange(kept_[use.group], KeptState::Present) == KeptState::Present) {
      return;
    }
    if (!std::exchange(hooked, true)) clocks_.host += kNanosecondsPerSecond * machine_.hook_cost.value;
    clocks_.host += grouping_.tensors[use.group] * tensor_ + event_;
    clocks_.compute = std::max(clocks_.compute, arrivals_[handed_over_++]);
  }

  void release(std::int32_t marker) {
    next_release_ = kNoRelease;
    for (const Use* use : in_use_) {
      if (use->release != marker) {
        next_release_ = std::min(next_release_, use->release);
        continue;
      }
      ring_.give_back(*use);
      clocks_.host += grouping_.tensors[use->group] * tensor_;
    }
    std::erase_if(in_use_, [&](const Use* use) { return use->release == marker; });
    must_wait_ = true;
  }

  const Grouping& grouping_;
  const Machine& machine_;
  const double event_;
  const double tensor_;
  Ring ring_;
  std::vector<KeptState> kept_;
  Clocks clocks_;
  double link_ = 0;  // when the copy stream is free
  double end_ = 0;   // of the last pass
  double uploaded_ = 0;
  std::array<double, 2> staged_{};  // when the last two staged uploads end
  std::vector<double> arrivals_;    // groups are handed over in the order of their uploads
  std::size_t handed_over_ = 0;
  std::size_t issued_ = 0;
  std::vector<const Use*> in_use_;
  std::int32_t next_release_ = kNoRelease;
  bool must_wait_ = true;
};

bool has_room_for(const PassProfile& pass, const Grouping& grouping, std::vector<Use>& uses) {
  uses = find_uses(pass.readings, grouping.group_of, grouping.sized);
  return fit_uses(uses, grouping.buffer, grouping.arena);
}

}  // namespace

bool runs_other_passes(const Profile& profile, const Grouping& grouping) {
  std::vector<Use> uses;
  return std::ranges::all_of(profile.passes, [&](const PassProfile& pass) {
    return pass.sampled || has_room_for(pass, grouping, uses);
  });
}

std::optional<Estimate> estimate(const Profile& profile, const Grouping& grouping, const Machine& machine) {
  std::vector<std::vector<Use>> uses(profile.passes.size());
  for (std::size_t pass = 0; pass < uses.size(); ++pass) {
    if (profile.passes[pass].sampled && !has_room_for(profile.passes[pass], grouping, uses[pass]))
      return std::nullopt;
  }
  const std::vector<Use> nothing;
  Estimate total;
  for (const Sample& sample : profile.samples) {
    StageEstimate stage(grouping, machine);
    for (std::size_t index = 0; index < sample.weights.size(); ++index) {
      const std::size_t pass = sample.passes[index];
      const Estimate own =
          stage.run_pass(profile.passes[pass], uses[pass],
                         index + 1 < sample.passes.size() ? uses[sample.passes[index + 1]] : nothing);
      total.time += sample.weights[index] * own.time;
      total.uploaded += sample.weights[index] * own.uploaded;
    }
  }
  return total;
}

}  // namespace offsim::planning
