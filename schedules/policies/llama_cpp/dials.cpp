#include "offsim/schedules/policies/llama_cpp/dials.hpp"

#include <fmt/format.h>

#include <cmath>
#include <tuple>

#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/schedules/policies/llama_cpp/fit.hpp"
#include "offsim/workloads/language/conversion.hpp"
#include "offsim/workloads/machines/ram_budget.hpp"

namespace offsim::llama_cpp {
namespace {

// Assumed, beside the sweep's own margin: CUDA's pool of temporaries grows with the batch, and the compute
// buffer is an estimate.
constexpr Bytes kSpareDeviceMemory = kMiB * 256;
constexpr std::int64_t kMicroBatches[] = {kUsualMicroBatch, 1024, 2048, 4096, 8192};
// A cache of fewer tokens' experts loses them before they are wanted again.
constexpr std::int64_t kLeastCachedTokens = 2;
constexpr double kCpuShareStep = 0.05;
constexpr double kMostCpuShare = 0.95;  // at 1, the cache would never change

class SettingsFinder {
 public:
  SettingsFinder(const Workload& workload, const Machine& machine)
      : workload_(workload), decoder_(*workload.decoder), machine_(as_native(machine)), layout_(workload) {
    if (machine.device_memory) {
      room_ = *machine.device_memory - machine.native_context;
      if (machine.native_context > Bytes(0)) room_ -= kSpareDeviceMemory;
    }
  }

  std::vector<Dial> find() {
    const std::int64_t prompt = decoder_.prompt_tokens * decoder_.batch;
    for (const std::int64_t micro_batch : kMicroBatches) {
      Settings settings{
          .slots = decoder_.batch, .batch = std::max(micro_batch, kUsualBatch), .micro_batch = micro_batch};
      settings.context = layout_.context_of_run(settings);
      if (!add_placements(settings) || micro_batch >= prompt) break;
    }
    if (!for_cache_.empty()) add_with_cache();
    std::vector<Dial> all;
    for (const Settings& settings : found_) all.push_back(dial_of(settings));
    return all;
  }

 private:
  [[nodiscard]] bool fits(const Settings& settings) const { return layout_.device_bytes(settings) <= room_; }

  // Returns whether a larger micro-batch may still pay.
  bool add_placements(const Settings& settings) {
    if (fits(settings)) {
      add(settings);
      return layout_.has_experts() && settings.micro_batch < kUsualBatch;
    }
    const auto member = layout_.has_experts() ? &Settings::cpu_moe_layers : &Settings::cpu_ffn_layers;
    Settings by_part = settings;
    const std::int64_t whole = largest_that(layout_.layers(), [&](std::int64_t layers) {
      by_part.*member = layout_.layers() - layers;
      return fits(by_part);
    });
    by_part.*member = layout_.layers() - std::max<std::int64_t>(whole, 0);
    if (whole >= 0) add(by_part);
    if (whole >= 0 && layout_.has_experts()) {
      for_cache_.push_back(settings);
      return true;
    }
    Settings by_layer = layout_.has_experts() ? by_part : settings;
    const std::int64_t layers = largest_that(layout_.counted_layers(), [&](std::int64_t count) {
      by_layer.gpu_layers = count;
      return fits(by_layer);
    });
    by_layer.gpu_layers = std::max<std::int64_t>(layers, 0);
    if (layers >= 0 || found_.empty()) add(by_layer);
    return layers >= 0;
  }

  [[nodiscard]] double cpu_rate() const {
    const double of_cores = machine_.cpu_cores * machine_.core_read_rate.value;
    return of_cores > 0 ? std::min(of_cores, machine_.ram_rate.value) : machine_.ram_rate.value;
  }

  [[nodiscard]] const Figure& link_rate(const Settings& settings) const {
    return can_pin(settings) ? machine_.pinned_upload_rate : machine_.pageable_upload_rate;
  }

  // A trial is dear, so there is one. Its micro-batch is chosen as if each of the prompt's batches uploaded
  // all experts, and the cache's hits were in proportion to its size.
  void add_with_cache() {
    if (!suits_expert_cache(workload_) || decoder_.batch >= kLeastOffloadedBatch || cpu_rate() <= 0) return;
    Bytes of_token;
    Bytes all;
    for (const ExpertLayer& layer : workload_.mixture->layers) {
      if (layer.fused.empty()) return;
      of_token += expert_bytes(workload_, layer, 0) * layer.top_k;
      all += expert_bytes(workload_, layer, 0) * layer.experts;
    }
    for (Settings& settings : for_cache_) {
      settings.cpu_moe_layers = kAllLayers;
      settings.expert_cache = kMiB * ((room_ - layout_.device_bytes(settings)).count() / kMiB.count());
    }
    std::erase_if(for_cache_,
                  [&](const Settings& each) { return each.expert_cache < of_token * kLeastCachedTokens; });
    if (for_cache_.empty()) return;
    const auto prompt = static_cast<double>(decoder_.prompt_tokens * decoder_.batch);
    const auto answer =
        static_cast<double>((layout_.tokens_of_sequence() - decoder_.prompt_tokens) * decoder_.batch);
    Settings best = std::ranges::min(for_cache_, {}, [&](const Settings& each) {
      const double batches = std::ceil(prompt / static_cast<double>(each.micro_batch));
      return seconds_at(link_rate(each), batches * all.real()) +
             answer * of_token.real() * (1 - each.expert_cache.real() / all.real()) / cpu_rate();
    });
    // The misses end soonest when the CPU and the link finish their shares together.
    const double share = cpu_rate() / (cpu_rate() + link_rate(best).value);
    best.cpu_share = std::min(kMostCpuShare, kCpuShareStep * std::round(share / kCpuShareStep));
    add(best);
  }

  [[nodiscard]] bool can_pin(const Settings& settings) const {
    const RamBudget ram = ram_budget(machine_);
    const Bytes needed = layout_.host_bytes(settings);
    return (!ram.weights || needed <= *ram.weights) && (!ram.pinned || needed <= *ram.pinned);
  }

  // Pinned weights are uploaded faster, but take RAM that mapped ones only borrow.
  [[nodiscard]] bool gains_by_pinning(const Settings& settings) const {
    const bool has_weights_on_host = settings.cpu_moe_layers > 0 || settings.cpu_ffn_layers > 0 ||
                                     settings.gpu_layers < layout_.counted_layers();
    const bool uploads =
        decoder_.prompt_tokens * decoder_.batch >= kLeastOffloadedBatch || settings.expert_cache > Bytes(0);
    return has_weights_on_host && uploads && can_pin(settings);
  }

  // A larger micro-batch that leaves the same weights on the device is no slower, and takes its place.
  void add(const Settings& settings) {
    const auto placing = [](const Settings& each) {
      return std::tuple(each.gpu_layers, each.cpu_moe_layers, each.cpu_ffn_layers, each.expert_cache);
    };
    std::erase_if(found_, [&](const Settings& each) { return placing(each) == placing(settings); });
    found_.push_back(settings);
  }

  [[nodiscard]] Dial dial_of(const Settings& settings) const {
    const std::string experts = settings.cpu_moe_layers >= layout_.layers()
                                    ? "cpu_moe=true"
                                    : fmt::format("n_cpu_moe={}", settings.cpu_moe_layers);
    std::string schedule = fmt::format(
        "llama-cpp:{},n_cpu_ffn={},ctx_size={},batch_size={},ubatch_size={},load_mode={},"
        "moe_cache_mib={},moe_cache_cpu_share={:.2f}",
        experts, settings.cpu_ffn_layers, settings.context, settings.batch, settings.micro_batch,
        gains_by_pinning(settings) ? "none" : "auto", settings.expert_cache.count() / kMiB.count(),
        settings.cpu_share);
    if (settings.gpu_layers != kAllLayers || settings.cpu_moe_layers + settings.cpu_ffn_layers == 0)
      schedule += fmt::format(",n_gpu_layers={}", std::min(settings.gpu_layers, layout_.usual_all_layers()));
    return {.at = [schedule, weights = layout_.device_bytes(settings)](std::int64_t) {
      return Setting{schedule, weights};
    }};
  }

  const Workload& workload_;
  const Decoder& decoder_;
  const Machine machine_;
  const Layout layout_;
  Bytes room_ = kUnlimitedRam;
  std::vector<Settings> for_cache_;  // those that fit with no expert on the device
  std::vector<Settings> found_;
};

}  // namespace

std::vector<Dial> dials(const Workload& workload, const Machine& machine) {
  return SettingsFinder(workload, machine).find();
}

}  // namespace offsim::llama_cpp
