#include "offsim/workloads/language/cache_growth.hpp"

#include <algorithm>
#include <functional>
#include <limits>
#include <map>
#include <set>
#include <tuple>

#include "offsim/workloads/compile/compilation.hpp"
#include "offsim/workloads/language/ggml_graph.hpp"
#include "offsim/workloads/language/mixture.hpp"

namespace offsim {
namespace {

constexpr std::int64_t kNoWindow = std::numeric_limits<std::int64_t>::max();
// A kernel keeps its measured time while its traffic is within this factor of what was measured.
constexpr double kFarthestFromMeasured = 1.25;

// The positions of the steps that can grow. What experts do depends on the router, and never on the cache.
std::vector<std::size_t> steps_outside_experts(const Workload& workload, const Pass& pass) {
  std::set<ModuleId> experts;
  if (workload.mixture) {
    for (const ExpertLayer& layer : workload.mixture->layers) experts.insert(layer.module);
  }
  std::vector<std::size_t> positions;
  int depth = 0;
  for (std::size_t position = 0; position < pass.steps.size(); ++position) {
    const Step& step = pass.steps[position];
    if (const auto* enter = std::get_if<step::Enter>(&step)) depth += experts.contains(enter->module);
    if (depth == 0) positions.push_back(position);
    if (const auto* exit = std::get_if<step::Exit>(&step)) depth -= experts.contains(exit->module);
  }
  return positions;
}

// Makes the pass of a group of steps, by continuing each size as it went from one sample to the next.
class GrownPass {
 public:
  // The group's steps attend to `contexts` tokens, one after the other.
  GrownPass(Workload& workload, TokenSpan contexts)
      : workload_(workload), decoder_(*workload.decoder), contexts_(contexts) {
    for (std::size_t layer = 0; layer < decoder_.layers.size(); ++layer)
      layers_[decoder_.layers[layer].module] = static_cast<std::int32_t>(layer);
  }

  Pass make() {
    const Pass& earlier = workload_.passes[decoder_.growth->earlier];
    Pass pass = workload_.passes[decoder_.growth->later];
    const std::vector<std::size_t> from = steps_outside_experts(workload_, earlier);
    const std::vector<std::size_t> to = steps_outside_experts(workload_, pass);
    for (std::size_t at = 0; at < to.size(); ++at) grow(earlier.steps[from[at]], pass.steps[to[at]]);
    return pass;
  }

 private:
  void grow(const Step& earlier, Step& later) {
    if (const auto* enter = std::get_if<step::Enter>(&later)) {
      has_started_ = true;
      if (layers_.contains(enter->module)) running_layer_ = layers_[enter->module];
    } else if (const auto* exit = std::get_if<step::Exit>(&later)) {
      if (layers_.contains(exit->module)) running_layer_ = kNoCache;
    } else if (auto* allocate = std::get_if<step::Allocate>(&later)) {
      allocate->bytes = Bytes(grown(std::get<step::Allocate>(earlier).bytes.count(), allocate->bytes.count(),
                                    last_growth(allocate->cache)));
    } else if (auto* run = std::get_if<step::Run>(&later)) {
      run->kernel = grown_kernel(std::get<step::Run>(earlier).kernel, run->kernel, last_growth(run->cache));
    }
  }

  // The context beyond which a step's sizes stay. The cache that a pass is handed is one token behind.
  [[nodiscard]] std::int64_t last_growth(std::int32_t cache) const {
    const std::int32_t layer = cache == kNoCache ? running_layer_ : cache;
    const std::int64_t window = layer == kNoCache ? 0 : decoder_.layers[layer].cache.window;
    return window == 0 ? kNoWindow : window + (has_started_ ? 0 : 1);
  }

  // Never shrinks: after a long prompt, the first step finds more in a sliding window than later ones do.
  [[nodiscard]] std::int64_t grown(std::int64_t earlier, std::int64_t later, std::int64_t last) const {
    if (later <= earlier) return later;
    const auto rising =
        static_cast<double>(std::clamp<std::int64_t>(last - contexts_.first, 0, contexts_.count));
    const auto all = static_cast<double>(contexts_.count);
    const double sum = rising * (static_cast<double>(contexts_.first) + (rising - 1) / 2) +
                       (all - rising) * static_cast<double>(last);
    const double tokens = sum / all - static_cast<double>(std::min(decoder_.growth->context, last));
    const Bytes size = Bytes(later) + Bytes::rounded(static_cast<double>(later - earlier) * tokens);
    return std::max<std::int64_t>(1, size.count());
  }

  KernelId grown_kernel(KernelId earlier_id, KernelId later_id, std::int64_t last) {
    if (earlier_id == later_id) return later_id;
    const auto [entry, is_new] = kernels_.try_emplace({earlier_id, later_id, last});
    if (!is_new) return entry->second;
    const Kernel& earlier = workload_.kernels[earlier_id];
    Kernel kernel = workload_.kernels[later_id];
    const double measured_bytes = kernel.bytes.real();
    kernel.flops = grown(earlier.flops, kernel.flops, last);
    kernel.bytes = Bytes(grown(earlier.bytes.count(), kernel.bytes.count(), last));
    for (std::size_t axis = 0; axis < std::min(earlier.shape.size(), kernel.shape.size()); ++axis)
      kernel.shape[axis] = grown(earlier.shape[axis], kernel.shape[axis], last);
    if (kernel.bytes.real() > kFarthestFromMeasured * measured_bytes) kernel.measured.reset();
    return entry->second = workload_.kernels.add(std::move(kernel));
  }

  Workload& workload_;
  const Decoder& decoder_;
  TokenSpan contexts_;
  std::map<ModuleId, std::int32_t> layers_;
  std::int32_t running_layer_ = kNoCache;
  bool has_started_ = false;
  std::map<std::tuple<KernelId, KernelId, std::int64_t>, KernelId> kernels_;
};

// Drops the passes of an earlier decoding, which come after the prompt's and the samples.
void drop_decode_passes(Workload& workload) {
  const CacheGrowth& growth = *workload.decoder->growth;
  const PassId last = std::max({growth.earlier, growth.later, std::ranges::max(workload.stages[0].passes)});
  workload.passes.resize(last.index + 1);
}

void regroup_recorded_steps(Workload& workload, std::int64_t steps) {
  drop_decode_passes(workload);
  const std::int64_t prompt = workload.decoder->prompt_tokens;
  std::vector<PassId> passes;
  for (const StepGroup& group : group_steps(prompt, steps)) {
    Pass pass = GrownPass(workload, {prompt + std::ssize(passes) + 1, group.steps}).make();
    passes.insert(passes.end(), group.steps, workload.passes.add(std::move(pass)));
  }
  for (std::size_t stage = 0; stage < workload.stages.size(); ++stage) {
    if (!is_prefill(workload, stage)) workload.stages[stage].passes = passes;
  }
  workload.period = 1;
}

// Fusing kernels loses their sizes, so a compiled workload is changed as it was before, and compiled again.
void change_before_compiling(Workload& workload, const std::function<void()>& change) {
  if (!is_compiled(workload)) return change();
  const std::shared_ptr<const Compilation> compilation = workload.compilation;
  Workload eager = *compilation->eager;
  eager.stages = std::move(workload.stages);  // calls may have been added since; the passes have the same ids
  eager.repeated_stage = workload.repeated_stage;
  workload = std::move(eager);
  change();
  compile_workload(workload, compilation->settings);
}

// How much of a kernel's traffic is the cache's. Only attention takes the keys and the values at once.
Bytes traffic_in_cache(const Kernel& kernel, Bytes held) {
  if (kernel.op == "cat") return kernel.bytes;
  return std::min(kernel.bytes, kernel.kind == KernelKind::Attention ? held : Bytes(held.count() / 2));
}

// `factors` says for each layer how many times larger its cache becomes.
void resize_cache(Workload& workload, Pass& pass, const std::vector<double>& factors,
                  std::map<std::pair<KernelId, Bytes>, KernelId>& resized) {
  std::vector<Bytes> held(factors.size());
  std::map<std::int32_t, step::Allocate> slots;
  for (Step& step : pass.steps) {
    if (auto* allocate = std::get_if<step::Allocate>(&step); allocate && allocate->cache != kNoCache) {
      held[allocate->cache] += allocate->bytes;
      slots[allocate->slot] = *allocate;
      allocate->bytes = Bytes::rounded(allocate->bytes.real() * factors[allocate->cache]);
    } else if (const auto* free = std::get_if<step::Free>(&step); free && slots.contains(free->slot)) {
      held[slots[free->slot].cache] -= slots[free->slot].bytes;
      slots.erase(free->slot);
    } else if (auto* run = std::get_if<step::Run>(&step); run && run->cache != kNoCache) {
      Kernel kernel = workload.kernels[run->kernel];
      const Bytes more =
          Bytes::rounded(traffic_in_cache(kernel, held[run->cache]).real() * (factors[run->cache] - 1));
      if (more == Bytes()) continue;
      kernel.bytes += more;
      kernel.measured.reset();
      const auto [entry, is_new] = resized.try_emplace({run->kernel, kernel.bytes});
      if (is_new) entry->second = workload.kernels.add(std::move(kernel));
      run->kernel = entry->second;
    }
  }
}

void retype_cache(Workload& workload, const std::string& type) {
  const std::shared_ptr<const Decoder> before = workload.decoder;
  const auto after = std::make_shared<Decoder>(*before);
  after->kv_type = type;
  workload.decoder = after;
  if (after->has_ggml_passes) return set_decode_steps(workload, std::ssize(workload.stages.back().passes));
  std::vector<double> factors;
  for (std::size_t layer = 0; layer < after->layers.size(); ++layer) {
    const Bytes was = cache_bytes_per_token(*before, layer);
    factors.push_back(was > Bytes() ? cache_bytes_per_token(*after, layer).real() / was.real() : 1);
  }
  std::map<std::pair<KernelId, Bytes>, KernelId> resized;
  for (Pass& pass : workload.passes) resize_cache(workload, pass, factors, resized);
}

}  // namespace

bool has_growing_cache(const Workload& workload) {
  if (!workload.decoder) return false;
  return workload.decoder->has_ggml_passes ||
         (workload.decoder->growth && are_growth_samples_alike(workload));
}

void set_decode_steps(Workload& workload, std::int64_t steps) {
  if (!workload.decoder->has_ggml_passes)
    return change_before_compiling(workload, [&] { regroup_recorded_steps(workload, steps); });
  const auto calls = static_cast<std::int64_t>(workload.stages.back().call) + 1;
  use_ggml_passes(workload, steps);
  set_calls(workload, calls);
}

void stop_cache_growth(Workload& workload) {
  if (!workload.decoder || !workload.decoder->growth) return;
  const auto decoder = std::make_shared<Decoder>(*workload.decoder);
  decoder->growth.reset();
  workload.decoder = decoder;
}

bool are_growth_samples_alike(const Workload& workload) {
  const Pass& earlier = workload.passes[workload.decoder->growth->earlier];
  const Pass& later = workload.passes[workload.decoder->growth->later];
  return std::ranges::equal(steps_outside_experts(workload, earlier), steps_outside_experts(workload, later),
                            [&](std::size_t one, std::size_t other) {
                              return earlier.steps[one].index() == later.steps[other].index();
                            });
}

void set_kv_type(Workload& workload, std::string_view type) {
  const std::string name = parse_kv_type(type);
  change_before_compiling(workload, [&] { retype_cache(workload, name); });
  workload.settings["kv_type"] = name;
}

}  // namespace offsim
