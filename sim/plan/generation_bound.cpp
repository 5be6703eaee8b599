#include "offsim/sim/plan/generation_bound.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>

#include "offsim/core/error.hpp"
#include "offsim/sim/plan/placed/demand.hpp"
#include "offsim/sim/plan/placed/expert_reads.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/language/ggml_graph.hpp"

namespace offsim {
namespace planning {
namespace {

// Routing is followed for this many tokens, which stand for the rest of a longer run.
constexpr std::int64_t kMostRoutedTokens = 1024;

// What the routers choose of the fused experts in some passes.
struct RoutedReads {
  std::vector<double> distinct;                 // of each layer, in the mean pass
  std::vector<std::map<double, double>> reads;  // of each layer: Demand::reads, in experts a pass
};

// Of one expert, the passes that read it. With foresight it is held only until a read that is sure to come.
void add_foreseen_reads(const std::vector<std::int64_t>& passes, double share,
                        std::map<double, double>& reads) {
  std::int64_t latest = -1;
  for (const std::int64_t pass : passes)
    reads[static_cast<double>(pass - std::exchange(latest, pass))] += share;
}

// Without, it is held in vain too: after a pass that read it, or after the others, it is worth its chance
// there.
void add_unforeseen_reads(const std::vector<std::int64_t>& passes, std::int64_t count, double share,
                          std::map<double, double>& reads) {
  if (passes.empty()) return;
  double repeats = 0;
  for (std::size_t at = 1; at < passes.size(); ++at) repeats += passes[at] == passes[at - 1] + 1 ? 1 : 0;
  const auto after_read = static_cast<double>(std::ssize(passes) - (passes.back() + 1 == count ? 1 : 0));
  const double others = static_cast<double>(passes.size()) - repeats;
  if (repeats > 0) reads[after_read / repeats] += share * repeats;
  reads[(static_cast<double>(count) - after_read) / others] += share * others;
}

enum class Foresight : std::uint8_t { Full, None };

RoutedReads follow_routers(const Workload& workload, const std::vector<TokenSpan>& passes,
                           Foresight foresight = Foresight::Full) {
  RoutedReads routed;
  const double share = 1 / static_cast<double>(passes.size());
  for (std::size_t layer = 0; workload.mixture && layer < workload.mixture->layers.size(); ++layer) {
    auto& reads = routed.reads.emplace_back();
    routed.distinct.push_back(workload.mixture->layers[layer].top_k);
    if (workload.mixture->layers[layer].fused.empty()) continue;
    std::vector<std::vector<std::int64_t>> readers(workload.mixture->layers[layer].experts);
    std::int64_t count = 0;
    for (std::int64_t pass = 0; pass < std::ssize(passes); ++pass) {
      for (const ExpertLoad& load : chosen_experts(workload, layer, passes[pass])) {
        readers[load.expert].push_back(pass);
        ++count;
      }
    }
    for (const std::vector<std::int64_t>& of_expert : readers) {
      if (foresight == Foresight::Full) {
        add_foreseen_reads(of_expert, share, reads);
      } else {
        add_unforeseen_reads(of_expert, std::ssize(passes), share, reads);
      }
    }
    routed.distinct.back() = static_cast<double>(count) / static_cast<double>(passes.size());
  }
  return routed;
}

// Equal passes in a row.
struct PassRun {
  const Pass* pass = nullptr;
  std::int64_t count = 1;
  std::int64_t cached_tokens = 0;  // that earlier passes left
  bool is_whole_prompt = false;    // it stands for any way of cutting the prompt into batches
};

class DemandBuilder {
 public:
  DemandBuilder(const Workload& workload, const Machine& machine, const RoutedReads& routed)
      : workload_(workload),
        machine_(machine),
        routed_(routed),
        reads_(workload),
        latest_(workload.tensors.size(), -1) {}

  void add(const PassRun& run, const Table<KernelId, Kernel>& kernels) {
    run_ = run;
    layers_.assign(routed_.distinct.size(), {});
    caches_.clear();
    std::optional<std::size_t> fused_layer;  // of a kernel between the products, which reads no weight
    for (const Step& each : run.pass->steps) {
      if (const auto* enter = std::get_if<step::Enter>(&each); enter != nullptr) enter_module(enter->module);
      if (std::holds_alternative<step::Exit>(each)) members_.pop_back();
      const auto* launch = std::get_if<step::Run>(&each);
      if (launch == nullptr) continue;
      const Kernel& kernel = kernels[launch->kernel];
      if (kernel.experts > 0 && reads_.layer_of(*launch)) fused_layer = reads_.layer_of(*launch);
      const std::optional<std::size_t> layer = kernel.experts > 0 ? fused_layer : members_.back();
      const double bytes = add_reads(*launch, kernel);
      if (layer) {
        add_experts(*layer, kernel, bytes);
      } else {
        add_serial(*launch, kernel, bytes);
      }
    }
    for (std::size_t layer = 0; layer < layers_.size(); ++layer) close_experts(layer);
    for (const auto& [layer, bytes] : caches_) {
      const Bytes held = cache_bytes(*workload_.decoder, layer, run.cached_tokens);
      if (run.cached_tokens > 0) demand_.reads[1] += times() * std::min(bytes, held).real();
    }
    demand_.passes += times();
  }

  Demand take() { return std::move(demand_); }

 private:
  // `_reading` is the time without the arithmetic.
  struct ExpertWork {
    double gpu = 0;
    double cpu = 0;
    double gpu_reading = 0;
    double cpu_reading = 0;
    double bytes = 0;
    double cpu_latency = 0;
    double cpu_per_byte = std::numeric_limits<double>::infinity();  // in the kernel that it reads fastest
    std::int32_t fused = 0;  // how many experts its kernels are made for
  };

  [[nodiscard]] double times() const { return static_cast<double>(run_.count); }

  void enter_module(ModuleId module) {
    if (member_layers_.empty() && workload_.mixture) {
      member_layers_.resize(workload_.modules.size());
      for (std::size_t layer = 0; layer < layers_.size(); ++layer) {
        const ExpertLayer& experts = workload_.mixture->layers[layer];
        if (!experts.fused.empty()) continue;
        for (const ModuleId member : workload_.modules[experts.module].children)
          member_layers_[member] = layer;
      }
    }
    const bool starts = !member_layers_.empty() && member_layers_[module];
    members_.push_back(starts ? member_layers_[module] : members_.back());
  }

  // Returns the bytes of weights that the kernel reads.
  double add_reads(const step::Run& launch, const Kernel& kernel) {
    const auto now = static_cast<std::int64_t>(demand_.passes);
    double sum = 0;
    for (const TensorId tensor : launch.reads) {
      const double bytes = reads_.bytes_read(kernel, tensor).real();
      sum += bytes;
      const bool is_routed = kernel.experts > 0 && reads_.layer_of(tensor);
      if (is_routed || bytes == 0 || latest_[tensor] >= now || workload_.tensors[tensor].shares.valid())
        continue;
      demand_.reads[static_cast<double>(now - latest_[tensor])] += bytes;
      demand_.reads[1] += bytes * (times() - 1);
      latest_[tensor] = now + run_.count - 1;
    }
    return kernel.experts > 0 ? std::min(sum, kernel.bytes.real()) : sum;
  }

  void add_serial(const step::Run& launch, const Kernel& kernel, double bytes) {
    double share = times();
    if (launch.cache != kNoCache) {
      caches_[launch.cache] = std::max(caches_[launch.cache], kernel.bytes);
      bytes += kernel.bytes.real();
    }
    if (run_.is_whole_prompt && (launch.cache != kNoCache || kernel.kind == KernelKind::Attention)) {
      // Small batches leave out the half that the mask hides, and more behind a window.
      const CacheKind kind =
          launch.cache == kNoCache ? CacheKind::None : workload_.decoder->layers[launch.cache].cache.kind;
      share = kind == CacheKind::Full || kind == CacheKind::Latent ? share / 2 : 0;
    }
    add_work(demand_,
             {{0, kernel_time(kernel, machine_).real()}, {bytes, cpu_kernel_time(kernel, machine_).real()}},
             share, machine_);
  }

  // A kernel is made for the usual number of experts, and its tokens may have chosen fewer.
  void add_experts(std::size_t layer, Kernel kernel, double bytes) {
    ExpertWork& work = layers_[layer];
    work.fused = std::max(work.fused, kernel.experts);
    if (kernel.experts > routed_.distinct[layer]) {
      const double chosen = routed_.distinct[layer] / kernel.experts;
      kernel.bytes -= std::min(kernel.bytes, Bytes::rounded(bytes * (1 - chosen)));
      if (kernel.measured) kernel.measured = Nanoseconds::rounded(kernel.measured->real() * chosen);
      kernel.experts = static_cast<std::int32_t>(routed_.distinct[layer]);
      bytes *= chosen;
    }
    work.bytes += bytes;
    work.gpu += kernel_time(kernel, machine_).real();
    const double cpu = cpu_kernel_time(kernel, machine_).real();
    const double latency = from_seconds(machine_.cpu_kernel_latency.value).real();
    work.cpu += cpu;
    work.cpu_latency += latency;
    if (bytes > 0) work.cpu_per_byte = std::min(work.cpu_per_byte, (cpu - latency) / kernel.bytes.real());
    kernel.flops = 0;
    work.gpu_reading += kernel_time(kernel, machine_).real();
    work.cpu_reading += cpu_kernel_time(kernel, machine_).real();
  }

  // All tokens chose the same experts, so each costs the same. The CPU takes whole ones, and its input and
  // its result must cross the link.
  [[nodiscard]] std::vector<WorkSplit> splits_of_equal_experts(const ExpertWork& work) const {
    const double handovers = 2e9 * machine_.copy_latency.value;
    std::vector<WorkSplit> ways{{0, work.gpu}};
    for (std::int32_t on_cpu = 1; on_cpu <= work.fused; ++on_cpu) {
      const double share = static_cast<double>(on_cpu) / work.fused;
      const double cpu = handovers + work.cpu_latency + share * work.bytes * work.cpu_per_byte;
      ways.push_back({share * work.bytes, std::max((1 - share) * work.gpu, cpu)});
    }
    return ways;
  }

  // The CPU may take those that few tokens chose.
  static std::vector<WorkSplit> splits_of_unequal_experts(const ExpertWork& work) {
    const auto gpu_share = [](double gpu, double cpu) { return cpu > 0 ? cpu / (gpu + cpu) : 0; };
    const double least =
        work.gpu * std::min(gpu_share(work.gpu, work.cpu), gpu_share(work.gpu_reading, work.cpu_reading));
    if (work.cpu_reading <= least) return {{work.bytes, least}};
    return {{work.bytes * least / work.cpu_reading, least}, {work.bytes, work.cpu_reading}};
  }

  // Both processors work on a layer's experts at once.
  void close_experts(std::size_t layer) {
    const ExpertWork& work = layers_[layer];
    const bool are_equal = work.bytes > 0 && !workload_.mixture->layers[layer].fused.empty() &&
                           work.fused == workload_.mixture->layers[layer].top_k &&
                           routed_.distinct[layer] == work.fused;
    add_work(demand_, are_equal ? splits_of_equal_experts(work) : splits_of_unequal_experts(work), times(),
             machine_);
    if (work.bytes == 0) return;
    if (work.fused == 0) return;
    const double each = expert_bytes(workload_, workload_.mixture->layers[layer], 0).real() *
                        std::min(1.0, work.fused / routed_.distinct[layer]);
    for (const auto& [passes, experts] : routed_.reads[layer])
      demand_.reads[passes] += times() * experts * each;
  }

  const Workload& workload_;
  const Machine& machine_;
  const RoutedReads& routed_;
  const ExpertReads reads_;
  Demand demand_;
  Table<TensorId, std::int64_t> latest_;  // the last pass that read it
  Table<ModuleId, std::optional<std::size_t>> member_layers_;
  std::vector<std::optional<std::size_t>> members_{std::nullopt};  // the list that each open call lies in
  PassRun run_;
  std::vector<ExpertWork> layers_;
  std::map<std::int32_t, Bytes> caches_;  // the most that one kernel reads of each
};

// llama.cpp runs a model with its own kernels, whatever the workload's. `batches` go with `runs`.
std::optional<StepBound> least_with_ggml(const Workload& workload, const Machine& machine,
                                         const RoutedReads& routed, const std::vector<PassRun>& runs,
                                         const std::vector<GgmlBatch>& batches) {
  DemandBuilder builder(workload, machine, routed);
  Table<KernelId, Kernel> kernels;
  Pass pass;
  try {
    for (std::size_t index = 0; index < runs.size(); ++index) {
      pass = ggml_pass(workload, batches[index], [&](const Kernel& kernel) { return kernels.add(kernel); });
      PassRun run = runs[index];
      run.pass = &pass;
      builder.add(run, kernels);
    }
  } catch (const InputError&) {
    return std::nullopt;  // then no schedule runs them
  }
  return least_pass(builder.take(), machine);
}

StepBound lesser_bound(const StepBound& own, const std::optional<StepBound>& other) {
  return other && other->step < own.step ? *other : own;
}

Nanoseconds least_first_token(const Workload& workload, const Machine& machine) {
  const std::int64_t tokens = workload.decoder->prompt_tokens;
  const RoutedReads routed = follow_routers(workload, {{0, std::min(tokens, kMostRoutedTokens)}});
  const std::optional<StepBound> ggml =
      least_with_ggml(workload, machine, routed, {{.is_whole_prompt = true}}, {{tokens, tokens}});
  if (ggml && workload.decoder->has_ggml_passes) return ggml->step;
  const std::size_t chunks = workload.stages.front().passes.size();
  std::vector<TokenSpan> spans;
  for (std::size_t pass = 0; pass < chunks; ++pass) spans.push_back(tokens_of(workload, 0, pass));
  const RoutedReads chunked = follow_routers(workload, spans);
  DemandBuilder builder(workload, machine, chunked);
  for (const PassId pass : workload.stages.front().passes)
    builder.add({&workload.passes[pass]}, workload.kernels);
  const Nanoseconds own = least_pass(builder.take(), machine).step * static_cast<std::int64_t>(chunks);
  return ggml ? std::min(own, ggml->step) : own;
}

StepBound least_of_passes(const Workload& workload, const Machine& machine, std::size_t stage,
                          std::size_t first, std::size_t count, Foresight foresight) {
  std::vector<TokenSpan> spans;
  for (std::size_t pass = first; pass < first + count && std::ssize(spans) < kMostRoutedTokens; ++pass)
    spans.push_back(tokens_of(workload, stage, pass));
  const RoutedReads routed = follow_routers(workload, spans, foresight);

  // Equal passes stand for their mean context, as in the lowering.
  const std::vector<PassId>& passes = workload.stages[stage].passes;
  std::vector<PassRun> runs;
  std::vector<GgmlBatch> batches;
  DemandBuilder builder(workload, machine, routed);
  for (std::size_t begin = 0, end = 0; begin < first + count; begin = end) {
    while (end < passes.size() && passes[end] == passes[begin]) ++end;
    if (end <= first) continue;
    const std::int64_t context =
        (tokens_of(workload, stage, begin).end() + tokens_of(workload, stage, end - 1).end()) / 2;
    const PassRun run{&workload.passes[passes[begin]],
                      static_cast<std::int64_t>(std::min(end, first + count) - std::max(begin, first)),
                      context - 1};
    builder.add(run, workload.kernels);
    runs.push_back(run);
    batches.push_back({1, context});
  }
  const StepBound own = least_pass(builder.take(), machine);
  if (!workload.decoder || workload.decoder->has_ggml_passes) return own;
  return lesser_bound(own, least_with_ggml(workload, machine, routed, runs, batches));
}

}  // namespace
}  // namespace planning

StepBound bound_on_any_processor(const Workload& workload, const Machine& machine, std::size_t stage,
                                 std::size_t first, std::size_t count) {
  return planning::least_of_passes(workload, machine, stage, first, count, planning::Foresight::Full);
}

Nanoseconds step_without_foresight(const Workload& workload, const Machine& machine) {
  const std::size_t stage = workload.repeated_stage;
  return planning::least_of_passes(workload, machine, stage, 0, workload.stages[stage].passes.size(),
                                   planning::Foresight::None)
      .step;
}

GenerationBound generation_bound(const Workload& workload, const Machine& machine) {
  const std::size_t stage = workload.repeated_stage;
  GenerationBound bound{
      bound_on_any_processor(workload, machine, stage, 0, workload.stages[stage].passes.size()).step,
      planning::least_first_token(workload, machine)};
  if (bound.step > Nanoseconds(0))
    bound.tokens_per_s = static_cast<double>(workload.decoder->batch) / to_seconds(bound.step);
  return bound;
}

}  // namespace offsim
