#include "offsim/sim/plan/layout.hpp"

namespace offsim::planning {
namespace {

constexpr double kNanosecondsPerSecond = 1e9;

// The timing of ReadAhead. Reads are uploaded, handed over and freed in their own order.
class ReaderEstimate {
 public:
  explicit ReaderEstimate(const Grouping& grouping)
      : room_(grouping.ring), latest_(grouping.sized.size(), -1) {}

  // False while the ring lacks room. `clock` is the host's, and `call` what it pays for each operation.
  bool read(const Use& use, double duration, double call, std::int32_t sources, double& clock) {
    std::ptrdiff_t& latest = latest_[use.group];
    const std::ptrdiff_t earlier = latest >= 0 && reads_[latest].occurrence == use.occurrence ? latest : -1;
    if (earlier >= handed_over_) return false;
    std::ptrdiff_t end = freed_;
    Bytes room = room_;
    for (; end <= earlier || room < use.bytes; room += reads_[end++].bytes) {
      if (end == uploaded_) return false;
    }
    if (std::exchange(freed_, end) < end) {
      clock += call;
      free_ = std::max(free_, reads_[end - 1].uploaded);
    }
    free_ = std::max(free_, clock + call) + duration;
    clock += call * (sources + 1);
    room_ = room - use.bytes;
    latest = std::ssize(reads_);
    reads_.push_back({use.bytes, use.occurrence, free_});
    return true;
  }

  [[nodiscard]] double next_to_upload() const { return reads_[uploaded_].done; }
  void upload_ends(double time) { reads_[uploaded_++].uploaded = time; }
  double hand_over() { return reads_[handed_over_++].done; }
  [[nodiscard]] double free() const { return free_; }

 private:
  struct Staged {
    Bytes bytes;
    std::int32_t occurrence = 0;
    double done = 0;
    double uploaded = 0;
  };

  Bytes room_;
  std::vector<std::ptrdiff_t> latest_;  // read of each group
  std::vector<Staged> reads_;
  std::ptrdiff_t freed_ = 0;
  std::ptrdiff_t uploaded_ = 0;
  std::ptrdiff_t handed_over_ = 0;
  double free_ = 0;  // when the reader has done all that it was given
};

struct PassAhead {
  const std::vector<Use>* uses = nullptr;
  Phase phase;
};

// The timing of lower_plan.cpp's Runner, for one stage.
class StageEstimate {
 public:
  StageEstimate(const Grouping& grouping, const Machine& machine)
      : grouping_(grouping),
        machine_(machine),
        event_(kNanosecondsPerSecond * machine.event_cost.value),
        tensor_(kNanosecondsPerSecond * machine.hook_tensor_cost.value),
        ring_(grouping.buffer, grouping.arena),
        kept_(grouping.sized.size(), KeptState::Away),
        reader_(grouping) {}

  Estimate run_pass(const PassProfile& pass, PassAhead now, PassAhead next) {
    now_ = now;
    next_ = next;
    const std::vector<Use>& uses = *now.uses;
    const double start = end_;
    const auto markers = static_cast<std::int32_t>(pass.stretches.size()) - 1;
    std::size_t needed = 0;
    for (std::int32_t marker = 0; marker < markers; ++marker) {
      clocks_ = pass.stretches[marker].after(clocks_);
      const bool released = marker == next_release_;
      if (released) release(marker);
      std::size_t due = needed;
      while (due < uses.size() && uses[due].need == marker) ++due;
      if (marker == 0 || released || due > needed) issue(due);
      for (bool hooked = false; needed < due; ++needed) hand_over(uses[needed], hooked);
    }
    clocks_ = pass.stretches.back().after(clocks_);
    issued_ -= uses.size();
    if (grouping_.ring > Bytes(0)) read_ -= uses.size();
    end_ = std::max(clocks_.host, clocks_.compute);
    return {end_ - start, std::exchange(uploaded_, 0)};
  }

 private:
  static constexpr std::int32_t kNoRelease = std::numeric_limits<std::int32_t>::max();

  // Counts the uses of this pass, then those of the next. Null for one that needs no upload.
  [[nodiscard]] const Use* upcoming(std::size_t position) const {
    const bool later = position >= now_.uses->size();
    const PassAhead& pass = later ? next_ : now_;
    const Use& use = (*pass.uses)[later ? position - now_.uses->size() : position];
    return (use.kept && kept_[use.group] != KeptState::Away) || pass.phase.inherits(use) ? nullptr : &use;
  }

  [[nodiscard]] bool is_read_ahead(const Use& use) const {
    return use.bytes <= grouping_.ring && grouping_.homes[use.group] != Home::Pinned;
  }

  [[nodiscard]] bool is_on_disk(const Use& use) const {
    return grouping_.homes[use.group] == Home::Disk && !grouping_.cached;
  }

  void read_ahead(std::size_t end) {
    for (; read_ < end; ++read_) {
      const Use* use = upcoming(read_);
      if (use == nullptr || !is_read_ahead(*use)) continue;
      const Figure& rate = is_on_disk(*use) ? machine_.disk_read_rate : machine_.host_copy_rate;
      const std::int32_t sources =
          grouping_.homes[use->group] == Home::Disk ? grouping_.tensors[use->group] : 1;
      if (!reader_.read(*use, kNanosecondsPerSecond * seconds_at(rate, use->bytes.real()), event_, sources,
                        clocks_.host))
        return;
    }
  }

  void issue(std::size_t due) {
    for (const std::size_t end = now_.uses->size() + next_.uses->size();; ++issued_) {
      if (grouping_.ring > Bytes(0)) read_ahead(end);
      if (issued_ == end) return;
      const Use* next = upcoming(issued_);
      if (next == nullptr) continue;
      const Use& use = *next;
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
    const bool staged = is_read_ahead(use);
    const bool pageable = grouping_.homes[use.group] != Home::Pinned && !staged;
    const double bytes = use.bytes.real();
    if (staged) {
      clocks_.host += event_;
      link_ = std::max(link_, reader_.next_to_upload());
    } else if (pageable) {
      clocks_.host = std::max(clocks_.host, reader_.free());
      if (is_on_disk(use)) clocks_.host += kNanosecondsPerSecond * seconds_at(machine_.disk_read_rate, bytes);
    }
    clocks_.host += kNanosecondsPerSecond * machine_.copy_call_cost.value;
    const Figure& rate = pageable ? machine_.pageable_upload_rate : machine_.pinned_upload_rate;
    link_ = std::max(link_, clocks_.host) +
            kNanosecondsPerSecond * (machine_.copy_latency.value + seconds_at(rate, bytes));
    if (pageable) clocks_.host = link_;
    clocks_.host += event_;
    if (staged) reader_.upload_ends(link_);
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
    if (now_.phase.inherits(use)) return;
    clocks_.host += grouping_.tensors[use.group] * tensor_;
    if (is_read_ahead(use))
      clocks_.host =
          std::max(clocks_.host, reader_.hand_over()) + kNanosecondsPerSecond * machine_.sync_cost.value;
    clocks_.host += event_;
    clocks_.compute = std::max(clocks_.compute, arrivals_[handed_over_++]);
  }

  void release(std::int32_t marker) {
    next_release_ = kNoRelease;
    for (const Use* use : in_use_) {
      if (use->release != marker) {
        next_release_ = std::min(next_release_, use->release);
        continue;
      }
      if (now_.phase.passes_on(*use)) continue;
      must_wait_ = true;
      ring_.give_back(*use);
      clocks_.host += grouping_.tensors[use->group] * tensor_;
    }
    std::erase_if(in_use_, [&](const Use* use) { return use->release == marker; });
  }

  const Grouping& grouping_;
  const Machine& machine_;
  const double event_;
  const double tensor_;
  Ring ring_;
  std::vector<KeptState> kept_;
  ReaderEstimate reader_;
  PassAhead now_;
  PassAhead next_;
  Clocks clocks_;
  double link_ = 0;  // when the copy stream is free
  double end_ = 0;   // of the last pass
  double uploaded_ = 0;
  std::vector<double> arrivals_;  // groups are handed over in the order of their uploads
  std::size_t handed_over_ = 0;
  std::size_t issued_ = 0;
  std::size_t read_ = 0;
  std::vector<const Use*> in_use_;
  std::int32_t next_release_ = kNoRelease;
  bool must_wait_ = true;
};

bool has_room_for(const PassProfile& pass, const Grouping& grouping, std::vector<Use>& uses) {
  uses = find_uses(pass.readings, grouping.group_of, grouping.sized);
  return fit_uses(uses, grouping.buffer, grouping.arena, grouping.period);
}

// For a component whose passes are all alike. Its second period stands for the later ones.
Sample sample_of_turns(const Profile& profile, std::int64_t period) {
  const std::int64_t calls = profile.calls / profile.stages;
  const std::int64_t count = std::min(calls, 1 + 2 * period);
  const auto stages = static_cast<double>(profile.stages);
  Sample sample{.passes = std::vector<std::size_t>(count < calls ? count + 1 : count),
                .weights = std::vector<double>(count, stages)};
  for (std::int64_t later = 0; later < std::min(period, calls - count); ++later) {
    const std::int64_t times = (calls - count - later + period - 1) / period;
    sample.weights[count - period + later] += stages * static_cast<double>(times);
  }
  return sample;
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
  std::vector<Sample> of_turns;
  if (grouping.period > 1) of_turns.push_back(sample_of_turns(profile, grouping.period));
  for (const Sample& sample : of_turns.empty() ? profile.samples : of_turns) {
    StageEstimate stage(grouping, machine);
    for (std::size_t index = 0; index < sample.weights.size(); ++index) {
      const std::size_t pass = sample.passes[index];
      const bool is_last = index + 1 == sample.passes.size();
      const Estimate own = stage.run_pass(
          profile.passes[pass], {&uses[pass], Phase(index, grouping.period, is_last)},
          {is_last ? &nothing : &uses[sample.passes[index + 1]], Phase(index + 1, grouping.period, false)});
      total.time += sample.weights[index] * own.time;
      total.uploaded += sample.weights[index] * own.uploaded;
    }
  }
  return total;
}

}  // namespace offsim::planning
