#include "offsim/schedules/language/placement.hpp"

#include <algorithm>
#include <map>
#include <memory>
#include <tuple>

#include "offsim/schedules/language/batch_emitter.hpp"
#include "offsim/schedules/lower.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/workloads/language/ggml_graph.hpp"

namespace offsim {
namespace {

// An expert is cached whole, so its layer's other fused tensors, such as biases, follow.
Placement with_whole_experts_cached(const Workload& workload, Placement placement) {
  if (!workload.mixture) return placement;
  for (Phase* phase : {&placement.prefill, &placement.decode}) {
    for (const ExpertLayer& layer : workload.mixture->layers) {
      const auto is_cached = [&](TensorId tensor) { return phase->placings[tensor] == Placing::Cached; };
      if (std::ranges::none_of(layer.fused, is_cached)) continue;
      for (const TensorId tensor : layer.fused) phase->placings[tensor] = Placing::Cached;
    }
  }
  return placement;
}

// Cuts each pass into batches, and takes the device from one phase to the next.
class PlacedRun {
 public:
  PlacedRun(Builder& builder, Weights& weights, ComponentId component, Placement placement)
      : builder_(builder),
        workload_(builder.workload()),
        component_(component),
        placement_(with_whole_experts_cached(workload_, std::move(placement))),
        memory_(builder, weights, component, placement_),
        emitter_(builder, memory_, placement_) {
    if (placement_.micro_batch) builder.mark_native();
  }

  void set_up() {
    memory_.set_up();
    const auto first = std::ranges::find(workload_.stages, component_, &Stage::component);
    if (first == workload_.stages.end()) return;
    const auto stage = static_cast<std::size_t>(first - workload_.stages.begin());
    const TokenSpan tokens = batches_of(stage, 0).front();
    if (has(placement_.prefill, Placing::Cpu) || has(placement_.decode, Placing::Cpu))
      memory_.host_handover(emitter_.handover_bytes(tokens.count));
    enter(phase_of(stage, tokens));
  }

  // Passes in a row that are equal share a number, unless what they do depends on their tokens.
  std::vector<std::int32_t> variants(const Stage& stage) {
    const auto index = static_cast<std::size_t>(&stage - workload_.stages.data());
    std::vector<std::int32_t> numbers(stage.passes.size());
    contexts_.clear();
    for (std::size_t first = 0, end = 0; first < numbers.size(); first = end) {
      while (end < numbers.size() && stage.passes[end] == stage.passes[first]) ++end;
      const TokenSpan tokens = batches_of(index, first).front();
      const std::int64_t context = (tokens.end() + tokens_of(workload_, index, end - 1).end()) / 2;
      const bool differs =
          is_prefill(workload_, index) ||
          placed_pass(stage.passes[first], {1, context}, phase_of(index, tokens)).follows_routers;
      const std::size_t group = placement_.micro_batch ? first : 0;
      contexts_[group] = context;
      for (std::size_t pass = first; pass < end; ++pass)
        numbers[pass] = differs ? ~static_cast<std::int32_t>(pass) : static_cast<std::int32_t>(group);
    }
    return numbers;
  }

  void emit_pass(const PassStart& start) {
    const std::vector<TokenSpan> batches = batches_of(start.stage, start.index);
    for (const TokenSpan& tokens : batches) {
      const Phase& phase = phase_of(start.stage, tokens);
      enter(phase);
      GgmlBatch batch{1, std::prev(contexts_.upper_bound(start.index))->second};
      if (is_prefill(workload_, start.stage))
        batch = {tokens.count, tokens.end(), !start.next.valid() && &tokens == &batches.back()};
      emitter_.emit(placed_pass(start.pass, batch, phase), phase, tokens);
    }
  }

  void describe(State& state) const {
    state.push_back(phase_ == &placement_.prefill ? 1 : 0);
    memory_.describe(state);
  }

 private:
  [[nodiscard]] std::int64_t sequences() const { return workload_.decoder ? workload_.decoder->batch : 1; }

  [[nodiscard]] std::vector<TokenSpan> batches_of(std::size_t stage, std::size_t pass) const {
    const TokenSpan all = tokens_of(workload_, stage, pass);
    if (!placement_.micro_batch) return {all};
    const std::int64_t size = std::max<std::int64_t>(1, *placement_.micro_batch / sequences());
    std::vector<TokenSpan> batches;
    for (std::int64_t first = all.first; first < all.end(); first += size)
      batches.push_back({first, std::min(size, all.end() - first)});
    return batches;
  }

  [[nodiscard]] const Phase& phase_of(std::size_t stage, TokenSpan tokens) const {
    const bool is_large = placement_.prefill_from ? tokens.count * sequences() >= *placement_.prefill_from
                                                  : is_prefill(workload_, stage);
    return is_large ? placement_.prefill : placement_.decode;
  }

  [[nodiscard]] bool has(const Phase& phase, Placing placing) const {
    return std::ranges::any_of(workload_.components[component_].tensors,
                               [&](TensorId tensor) { return phase.placings[tensor] == placing; });
  }

  const PlacedPass& placed_pass(PassId id, GgmlBatch batch, const Phase& phase) {
    batch.cache_types = placement_.cache_types;
    const Pass* pass = &builder_.pass(id);
    if (placement_.micro_batch) {
      const auto [entry, is_new] = ggml_passes_.try_emplace({batch.tokens, batch.context, batch.has_output});
      if (is_new)
        entry->second =
            ggml_pass(workload_, batch, [&](const Kernel& kernel) { return builder_.add_kernel(kernel); });
      pass = &entry->second;
    }
    const auto [entry, is_new] = placed_.try_emplace({pass, &phase});
    if (is_new) entry->second = place_pass(builder_, *pass, placement_, phase);
    return entry->second;
  }

  PlacedMemory::Sizes sizes_for(const Phase& phase) {
    PlacedMemory::Sizes sizes{.working = phase.working_memory.value_or(Bytes(0))};
    if (has(phase, Placing::Cached)) sizes.experts = phase.expert_pool;
    if (!has(phase, Placing::Streamed)) return sizes;
    sizes.streamed = phase.stream_buffer;
    for (const PassId pass : passes_of(workload_, component_))
      sizes.streamed = std::max(sizes.streamed, placed_pass(pass, {}, phase).largest_streamed);
    return sizes;
  }

  void enter(const Phase& phase) {
    const Phase* before = std::exchange(phase_, &phase);
    if (before == &phase || (before != nullptr && placement_.prefill_from)) return;
    PlacedMemory::Sizes sizes = sizes_for(phase);
    if (placement_.prefill_from) {
      const PlacedMemory::Sizes other =
          sizes_for(&phase == &placement_.prefill ? placement_.decode : placement_.prefill);
      sizes = {std::max(sizes.working, other.working), std::max(sizes.streamed, other.streamed),
               std::max(sizes.experts, other.experts)};
    }
    if (sizes.experts != std::exchange(expert_pool_, sizes.experts)) emitter_.experts().drop_all();
    if (memory_.arrange(phase, sizes) && placement_.set_up_experts)
      placement_.set_up_experts(emitter_.experts());
  }

  Builder& builder_;
  const Workload& workload_;
  const ComponentId component_;
  const Placement placement_;
  PlacedMemory memory_;
  BatchEmitter emitter_;
  const Phase* phase_ = nullptr;
  Bytes expert_pool_;
  std::map<std::size_t, std::int64_t> contexts_;  // of the stage's groups of equal passes, by their first
  std::map<std::tuple<std::int64_t, std::int64_t, bool>, Pass> ggml_passes_;
  std::map<std::pair<const Pass*, const Phase*>, PlacedPass> placed_;
};

Hooks hooks_for_placement(Builder& builder, Weights& weights, ComponentId component, Placement placement) {
  const auto run = std::make_shared<PlacedRun>(builder, weights, component, std::move(placement));
  return {.set_up = [run] { run->set_up(); },
          .emit_pass = [run](const PassStart& start) { run->emit_pass(start); },
          .describe = [run](State& state) { run->describe(state); },
          .variants = [run](const Stage& stage) { return run->variants(stage); }};
}

}  // namespace

Placement all_resident(const Workload& workload) {
  const Phase phase{.placings = Table<TensorId, Placing>(workload.tensors.size(), Placing::Resident)};
  return {.prefill = phase, .decode = phase};
}

Hooks placed_hooks(const Target& target, Placement placement) {
  return hooks_for_placement(target.builder, target.weights, target.component, std::move(placement));
}

Program lower_placement(const Workload& workload, const Placement& placement) {
  return lower_with(workload, [&](Builder& builder, Weights& weights, ComponentId component) {
    return hooks_for_placement(builder, weights, component, placement);
  });
}

}  // namespace offsim
