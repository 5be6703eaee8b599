#include <fmt/format.h>

#include <algorithm>
#include <functional>

#include "offsim/profiler/analysis/diagnosis.hpp"

namespace offsim::recorded {
namespace {

// What costs less than this share of the run is not worth a change.
constexpr double kWorthAdvice = 0.02;
// For the host the share is higher, since the profiler itself slows it.
constexpr double kWorthHostAdvice = 0.15;
// Below this rate, the link is narrower or older than PCIe 4 x16 (22 GB/s and more; docs/machines.md).
constexpr double kSlowLink = 14e9;

class Adviser {
 public:
  explicit Adviser(const Diagnosis& diagnosis)
      : diagnosis_(diagnosis), overlap_(diagnosis.overlap), path_(diagnosis.path) {}

  std::vector<std::string> advise() && {
    on_overlap();
    for (const CopyGroup& group : diagnosis_.copies) on_copies(group);
    on_host();
    add(path_[PathPart::Kernels], 0.8,
        fmt::format(
            "Kernels are {} of the critical path, so the run is bound by compute; a change of schedule "
            "cannot gain more than the rest.",
            percent(path_[PathPart::Kernels])));
    std::ranges::stable_sort(found_, std::greater(), &Advice::first);
    std::vector<std::string> texts;
    texts.reserve(found_.size());
    for (Advice& advice : found_) texts.push_back(std::move(advice.second));
    return texts;
  }

 private:
  using Advice = std::pair<Nanoseconds, std::string>;

  // Against the time in which the GPUs work, so that a long idle set-up does not hide slow copies.
  [[nodiscard]] bool matters(Nanoseconds gpu_time) const {
    return gpu_time > Nanoseconds() && gpu_time.real() >= kWorthAdvice * overlap_.busy.real();
  }
  [[nodiscard]] Nanoseconds each_device(Nanoseconds time) const {
    return Nanoseconds(time.count() / overlap_.devices);
  }
  [[nodiscard]] std::string percent(Nanoseconds time) const {
    return fmt::format("{:.0f}%", 100 * time.real() / std::max(1.0, diagnosis_.span.real()));
  }
  void add(Nanoseconds stake, double least_share, std::string text) {
    if (stake > Nanoseconds() && stake.real() >= least_share * diagnosis_.span.real()) {
      found_.emplace_back(stake, std::move(text));
    }
  }

  void on_overlap() {
    const Nanoseconds exposed = overlap_.copy_time - overlap_.hidden_copy_time;
    const Nanoseconds shared = diagnosis_.upload_time_in_compute_streams;
    if (!matters(exposed) || !matters(diagnosis_.upload_time)) return;
    const Nanoseconds other_work = overlap_.busy - exposed;
    const Nanoseconds gain = each_device(std::min(exposed, other_work - overlap_.hidden_copy_time));
    if (shared * 2 >= diagnosis_.upload_time) {
      add(each_device(exposed), 0,
          fmt::format("{} share the compute stream, so none overlaps its kernels. Prefetching on a copy "
                      "stream (use_stream=True in diffusers) can hide up to {} of their {}.",
                      shared == diagnosis_.upload_time ? "The uploads" : "Most uploads",
                      format_duration(std::min(gain, each_device(shared))),
                      format_duration(each_device(shared))));
    } else if (matters(gain) && exposed * 4 >= overlap_.copy_time) {
      add(each_device(exposed), 0,
          fmt::format("The uploads have their own stream, yet {} of copying runs with no kernel beside it. "
                      "Start them earlier, and let the compute stream wait for an event instead of the host.",
                      format_duration(each_device(exposed))));
    }
    if (diagnosis_.upload_time > other_work) {
      add(each_device(diagnosis_.upload_time - other_work), kWorthAdvice,
          fmt::format(
              "Uploads take {} and the GPU's other work {}, so no overlap can hide them. Move fewer "
              "bytes: keep layers resident, quantize the weights, or run a larger batch for each upload.",
              format_duration(each_device(diagnosis_.upload_time)),
              format_duration(each_device(other_work))));
    }
  }

  void on_copies(const CopyGroup& group) {
    if (group.kind == SpanKind::DeviceCopy || !matters(group.time) || !group.rate) return;
    const bool is_upload = group.kind == SpanKind::Upload;
    const std::string what = is_upload ? "uploads" : "downloads";
    const Nanoseconds stake = path_[is_upload ? PathPart::Uploads : PathPart::Downloads];
    const Nanoseconds at_least(1);
    if (group.bytes < kLargeCopy) return;
    if (group.host_memory == Memory::Pageable) {
      add(std::max(stake, at_least), 0,
          fmt::format(
              "{} of {} use pageable memory, which reaches {:.1f} GB/s and holds the host for each copy. "
              "Pin it (pin_memory()) and copy with non_blocking=True.",
              format_bytes(group.bytes), what, *group.rate / 1e9));
    } else if (group.host_memory == Memory::Pinned && group.large_rate && *group.large_rate < kSlowLink) {
      add(std::max(stake, at_least), 0,
          fmt::format(
              "Large pinned {} reach only {:.1f} GB/s. Check the link's generation and width (nvidia-smi "
              "-q), whether other GPUs share it, and the memory's NUMA node.",
              what, *group.large_rate / 1e9));
    }
    if (!is_upload) {
      add(stake, kWorthAdvice,
          fmt::format(
              "Downloads are {} of the critical path. Weights that did not change need no copy back: keep "
              "the host's copy and drop the device's.",
              percent(stake)));
    }
  }

  void on_host() {
    std::int64_t waits = 0;
    for (const HostSyncs& syncs : diagnosis_.syncs) waits += syncs.kind == WaitKind::Queue ? 0 : syncs.count;
    const Nanoseconds host = path_[PathPart::Host];
    const auto is_allocation = [](const CriticalPath::Item& item) {
      const bool is_call = item.name.starts_with("cu") || item.name.starts_with("hip");
      return is_call && (mentions(item.name, "lloc") || mentions(item.name, "Free") ||
                         mentions(item.name, "HostRegister"));
    };
    Nanoseconds allocating;
    for (const CriticalPath::Item& item : path_.items)
      allocating += is_allocation(item) ? item.time : Nanoseconds();
    add(allocating, 0.05,
        fmt::format(
            "Allocating, pinning and freeing memory are {} of the critical path. Leave the first pass out "
            "of the trace, reuse pinned buffers, and do not empty PyTorch's cache between layers.",
            percent(allocating)));
    // A host that is only just ahead of the GPU lies on the path, yet a faster one would gain little.
    const Nanoseconds idle = diagnosis_.span - each_device(overlap_.busy);
    add(std::min(host - allocating, idle), kWorthHostAdvice,
        fmt::format(
            "The GPU is idle for {} of the run, and the host's work is {} of the critical path. {}Launch "
            "fewer kernels (torch.compile, CUDA graphs) or give each more work. The profiler's own overhead "
            "is part of this time.",
            percent(idle), percent(host - allocating),
            waits > 1 ? fmt::format(
                            "The host waits for the GPU {} times, and cannot work ahead past a wait. ", waits)
                      : ""));
  }

  const Diagnosis& diagnosis_;
  const Overlap& overlap_;
  const CriticalPath& path_;
  std::vector<Advice> found_;
};

}  // namespace

std::vector<std::string> advise(const Diagnosis& diagnosis) { return Adviser(diagnosis).advise(); }

}  // namespace offsim::recorded
