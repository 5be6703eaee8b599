#include "offsim/sim/plan/placed/rounds.hpp"

#include <algorithm>
#include <deque>
#include <optional>

namespace offsim::planning {
namespace {

// When uploads through a buffer arrive. Time is counted in the bytes that the link could carry.
class UploadClock {
 public:
  explicit UploadClock(Bytes buffer) : buffer_(buffer) {}

  void pass(double time) { now_ += time; }

  // Runs the kernel, and streams its weights if they can be there by now.
  bool stream_in_time(const DenseKernel& kernel) {
    Bytes held = kernel.size;
    auto kept = held_.end();
    for (; kept != held_.begin() && held + std::prev(kept)->size <= buffer_; --kept)
      held += std::prev(kept)->size;
    const double start = std::max(link_free_, kept == held_.begin() ? 0 : std::prev(kept)->dropped);
    const bool is_in_time = kernel.size <= buffer_ && start + kernel.size.real() <= now_;
    pass(kernel.link_meanwhile);
    if (!is_in_time) return false;
    link_free_ = start + kernel.size.real();
    held_.erase(held_.begin(), kept);
    held_.push_back({kernel.size, now_});
    return true;
  }

 private:
  struct Held {
    Bytes size;
    double dropped = 0;
  };

  Bytes buffer_;
  double now_ = 0;
  double link_free_ = 0;
  std::deque<Held> held_;
};

class RoundPlacer {
 public:
  RoundPlacer(std::span<const DenseKernel> kernels, DenseLimits limits)
      : kernels_(kernels), placings_(kernels.size(), Placing::Cpu), room_(limits.resident), limits_(limits) {}

  // The last kernel is a model's output, which is large, and beside which no upload runs.
  void place(Rounds rounds, bool keeps_last) {
    const std::size_t last = kernels_.size() - 1;
    if (keeps_last && kernels_[last].size <= room_) keep(last);
    double all = 0;
    for (std::size_t at = 0; at < last; ++at) all += kernels_[at].size.real();
    UploadClock clock(rounds.buffer);
    double passed = 0;
    for (std::size_t done = 0, at = 0; done < rounds.count; ++done) {
      const double reach = all * static_cast<double>(done + 1) / static_cast<double>(rounds.count);
      double due = room_.real() / static_cast<double>(rounds.count - done);
      bool is_on_gpu = true;
      for (; at < last && passed + kernels_[at].size.real() / 2 <= reach; ++at) {
        passed += kernels_[at].size.real();
        if (!is_on_gpu) continue;
        if (clock.stream_in_time(kernels_[at]) && kernels_[at].size <= limits_.streamed) {
          placings_[at] = Placing::Streamed;
          limits_.streamed -= kernels_[at].size;
        } else if (kernels_[at].size <= room_ && kernels_[at].size.real() / 2 <= due) {
          keep(at);
          due -= kernels_[at].size.real();
        } else {
          is_on_gpu = false;
          clock.pass(rounds.buffer.real());
        }
      }
    }
    fill_room(Placing::Cpu);
    trade_for_last_room();
    fill_room(Placing::Streamed);
  }

  [[nodiscard]] const std::vector<Placing>& placings() const { return placings_; }

  [[nodiscard]] Bytes on_cpu() const {
    Bytes sum;
    for (std::size_t at = 0; at < kernels_.size(); ++at)
      sum += placings_[at] == Placing::Cpu ? kernels_[at].size : Bytes();
    return sum;
  }

 private:
  void keep(std::size_t at) {
    placings_[at] = Placing::Resident;
    room_ -= kernels_[at].size;
  }

  // Of taking the kernel from the CPU, or of giving it to it.
  [[nodiscard]] Bytes cost_of_change(std::size_t at) const {
    const auto is_alike = [&](std::size_t other) {
      return other >= kernels_.size() ||
             (placings_[other] == Placing::Cpu) == (placings_[at] == Placing::Cpu);
    };
    return is_alike(at - 1) && is_alike(at + 1) ? limits_.handover : Bytes();
  }

  // The one with that placing whose score is the highest above 0.
  template <class Score>
  [[nodiscard]] std::optional<std::size_t> best_of(Placing placing, const Score& score) const {
    std::optional<std::size_t> best;
    double highest = 0;
    for (std::size_t at = 0; at < kernels_.size(); ++at) {
      if (placings_[at] != placing || score(at) <= highest) continue;
      highest = score(at);
      best = at;
    }
    return best;
  }

  void fill_room(Placing from) {
    const auto gain = [&](std::size_t at) {
      return kernels_[at].size > room_
                 ? 0
                 : (kernels_[at].size - (from == Placing::Cpu ? cost_of_change(at) : Bytes())).real();
    };
    while (const auto at = best_of(from, gain)) keep(*at);
  }

  // One more of the CPU's stays if smaller ones, which are less together, can make way for it.
  void trade_for_last_room() {
    const auto cheapness = [&](std::size_t at) {
      return 1 / (kernels_[at].size + cost_of_change(at)).real();
    };
    const std::optional<std::size_t> coming = best_of(Placing::Cpu, cheapness);
    if (!coming) return;
    RoundPlacer traded = *this;
    Bytes gain = kernels_[*coming].size - cost_of_change(*coming);
    traded.keep(*coming);
    while (traded.room_ < Bytes(0) && gain > Bytes(0)) {
      // The nearest to what is missing, with an excess counted double.
      const auto leaving = traded.best_of(Placing::Resident, [&](std::size_t at) {
        const Bytes excess = kernels_[at].size + traded.room_;
        return 1 / (std::max(excess * 2, Bytes() - excess) + traded.cost_of_change(at) + Bytes(1)).real();
      });
      gain -= kernels_[leaving.value()].size + traded.cost_of_change(*leaving);
      traded.placings_[*leaving] = Placing::Cpu;
      traded.room_ += kernels_[*leaving].size;
    }
    if (gain > Bytes(0)) *this = std::move(traded);
  }

  std::span<const DenseKernel> kernels_;
  std::vector<Placing> placings_;
  Bytes room_;
  DenseLimits limits_;
};

}  // namespace

// Norms and the like are not worth a change of processor, so they follow their neighbours.
std::vector<Placing> place_in_rounds(std::span<const DenseKernel> kernels, Rounds rounds,
                                     DenseLimits limits) {
  constexpr std::int64_t kSmallPartOfMean = 32;
  Bytes all;
  for (const DenseKernel& kernel : kernels) all += kernel.size;
  const auto is_small = [&](const DenseKernel& kernel) {
    return kernel.size * kSmallPartOfMean * std::ssize(kernels) < all;
  };
  std::vector<DenseKernel> large;
  for (const DenseKernel& kernel : kernels) {
    if (!is_small(kernel)) {
      large.push_back(kernel);
      continue;
    }
    limits.resident -= kernel.size;
    if (!large.empty()) large.back().link_meanwhile += kernel.link_meanwhile;
  }
  std::vector<Placing> placings(kernels.size(), Placing::Cpu);
  if (limits.resident < Bytes(0) || large.empty()) return placings;

  std::vector placers(2, RoundPlacer(large, limits));
  placers.front().place(rounds, true);
  placers.back().place(rounds, false);
  const std::vector<Placing>& of_large =
      std::ranges::min_element(placers, {}, &RoundPlacer::on_cpu)->placings();
  const auto is_on_gpu = [&](std::size_t index) {
    return index < of_large.size() && of_large[index] != Placing::Cpu;
  };
  for (std::size_t at = 0, next = 0; at < kernels.size(); ++at) {
    if (!is_small(kernels[at])) {
      placings[at] = of_large[next++];
    } else if (is_on_gpu(next - 1) || is_on_gpu(next)) {
      placings[at] = Placing::Resident;
    }
  }
  return placings;
}

}  // namespace offsim::planning
