#include "offsim/sim/plan/placed/recipe.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "offsim/schedules/plan/uses.hpp"
#include "offsim/sim/plan/placed/weight_homes.hpp"

namespace offsim::planning {

RecipeFiller::RecipeFiller(const Workload& workload, const Machine& machine, Ranking ranking,
                           const std::vector<std::optional<std::int64_t>>& micro_batches)
    : workload_(workload), machine_(machine), native_(as_native(machine)), ranking_(std::move(ranking)) {
  for (const std::optional<std::int64_t> batch : micro_batches)
    passes_[batch] = needs_of_passes(workload, batch ? native_ : machine_, batch);
}

const Machine& RecipeFiller::machine_for(const Recipe& recipe) const {
  return recipe.micro_batch ? native_ : machine_;
}

Bytes RecipeFiller::footprint(const Recipe& recipe, std::span<const TensorId> tensors) const {
  constexpr Bytes kOwnSegment = kMiB * 10;  // from here on, PyTorch's allocator gives a tensor a segment
  const bool is_exact = !machine_for(recipe).caching_allocators;
  Bytes sum;
  for (const TensorId tensor : tensors) {
    const Bytes bytes = workload_.tensors[tensor].bytes;
    sum += is_exact ? bytes : bytes < kOwnSegment ? slot_size(bytes) : arena_size(bytes);
  }
  return sum;
}

// The GPU's time goes by the bytes, and a layer whose cache is on the host adds the CPU's attention.
std::vector<DenseKernel> RecipeFiller::dense_kernels(const Recipe& recipe, const PlacedPlan& plan) const {
  const StepPace& pace = passes_.at(recipe.micro_batch).pace;
  const double link = machine_.pinned_upload_rate.value / 1e9;
  std::set<TensorId> after_host_caches;
  for (const std::size_t layer : plan.host_caches) {
    if (!ranking_.dense[layer + 1].empty()) after_host_caches.insert(ranking_.dense[layer + 1].back());
  }
  std::vector<DenseKernel> kernels;
  double all = 1;
  for (const TensorBlock& block : ranking_.kernels)
    all += kernels.emplace_back(DenseKernel{footprint(recipe, block)}).size.real();
  for (std::size_t at = 0; at < kernels.size(); ++at) {
    double time = pace.gpu * kernels[at].size.real() / all;
    if (after_host_caches.contains(ranking_.kernels[at].back()))
      time += pace.caches_on_cpu / static_cast<double>(ranking_.dense.size() - 1);
    kernels[at].link_meanwhile = link * time;
  }
  return kernels;
}

// Uploads hide best between resident layers.
std::vector<RecipeFiller::Candidate> RecipeFiller::candidates(const Recipe& recipe,
                                                              const PhaseRecipe& own) const {
  std::vector<Candidate> list;
  const auto add = [&](const TensorBlock& block, Placing otherwise) {
    for (const TensorId tensor : block) {
      if (!recipe.is_live || !ranking_.is_looked_up[tensor]) list.push_back({tensor, otherwise});
    }
  };
  // A prompt needs the output for one token alone.
  add(ranking_.dense.front(), &own != &recipe.decode ? recipe.decode.dense : own.dense);
  for (const std::size_t layer : spread_order(ranking_.dense.size() - 1))
    add(ranking_.dense[layer + 1], own.dense);
  if (own.experts != Placing::Cached) add(ranking_.single_experts, own.experts);
  add(ranking_.idle, recipe.is_live ? Placing::Streamed : Placing::Cpu);
  return list;
}

// The longest start of the list stays, beside the buffer that the others need. Without `room`, none does.
std::optional<RecipeFiller::FilledPhase> RecipeFiller::fill_phase(const Recipe& recipe,
                                                                  const PhaseRecipe& own,
                                                                  const std::vector<Candidate>& list,
                                                                  std::optional<Bytes> room) const {
  const auto is_idle = [&](const Candidate& each) {
    return std::ranges::count(ranking_.idle, each.tensor) > 0;
  };
  std::size_t count = list.size();
  while (own.experts == Placing::Cached && count > 0 && is_idle(list[count - 1]))
    --count;  // the pool's first
  const std::size_t most = count;

  Bytes held;
  for (const TensorId tensor : workload_.tensors.ids()) {
    if (recipe.is_live && ranking_.is_looked_up[tensor]) held += footprint(recipe, {&tensor, 1});
  }
  for (std::size_t index = 0; index < count; ++index) held += footprint(recipe, {&list[index].tensor, 1});
  Bytes buffer;
  for (; count > 0 && (!room || held + buffer > *room); --count) {
    const Candidate& leaving = list[count - 1];
    held -= footprint(recipe, {&leaving.tensor, 1});
    if (leaving.otherwise == Placing::Streamed)
      buffer = std::max(buffer, ranking_.read_together[leaving.tensor] * own.buffer_kernels);
  }
  if (room && held + buffer > *room) return std::nullopt;

  FilledPhase filled{.phase = {Table<TensorId, Placing>(workload_.tensors.size(), Placing::Resident), buffer,
                               own.buffer_kernels > 1 && buffer > Bytes(0)},
                     .spare = room ? *room - held - buffer : Bytes()};
  for (std::size_t index = count; index < list.size(); ++index)
    filled.phase.placings[list[index].tensor] = list[index].otherwise;
  for (const TensorId tensor : ranking_.single_experts) {
    if (own.experts == Placing::Cached) filled.phase.placings[tensor] = Placing::Cached;
  }
  const auto stays = [&](TensorId tensor) { return filled.phase.placings[tensor] == Placing::Resident; };
  filled.holds_dense = count == most || std::ranges::all_of(ranking_.dense, [&](const TensorBlock& block) {
                         return std::ranges::all_of(block, stays);
                       });
  return filled;
}

std::optional<RecipeFiller::FilledPhase> RecipeFiller::fill_decode(const Recipe& recipe,
                                                                   const PlacedPlan& plan, Bytes room) const {
  std::optional<FilledPhase> filled =
      fill_phase(recipe, recipe.decode, candidates(recipe, recipe.decode), room);
  if (!filled || filled->holds_dense || recipe.decode.dense != Placing::Cpu) return filled;
  PhasePlan& phase = filled->phase;
  phase.buffer = std::max(phase.buffer, recipe.rounds.buffer);
  phase.ahead |= recipe.rounds.buffer > Bytes(0);
  if (phase.buffer > room) return std::nullopt;
  filled->spare = room - phase.buffer;

  const std::vector<DenseKernel> kernels = dense_kernels(recipe, plan);
  const Machine& machine = machine_for(recipe);
  const double handover =
      2 * (machine.copy_latency.value + machine.copy_call_cost.value) + machine.sync_cost.value;
  const std::vector<Placing> placings = place_in_rounds(
      kernels, recipe.rounds,
      {.resident = filled->spare,
       .streamed = ram_budget(machine).pinned.value_or(kUnlimitedRam) - host_buffers(recipe, plan),
       .handover = Bytes::rounded(handover * machine.ram_rate.value)});
  for (std::size_t at = 0; at < kernels.size(); ++at) {
    for (const TensorId tensor : ranking_.kernels[at]) phase.placings[tensor] = placings[at];
    if (placings[at] == Placing::Resident) filled->spare -= kernels[at].size;
  }
  return filled;
}

// What the decoding keeps comes first, since the change of phase uploads the rest of that.
std::optional<RecipeFiller::FilledPhase> RecipeFiller::fill_prefill(const Recipe& recipe,
                                                                    const PlacedPlan& plan,
                                                                    Bytes room) const {
  std::vector<Candidate> list = candidates(recipe, *recipe.prefill);
  std::ranges::stable_sort(list, {}, [&](const Candidate& each) {
    const Placing later = plan.decode.placings[each.tensor];
    const bool is_read = ranking_.read_together[each.tensor] > Bytes(0);
    return std::tuple(!is_read, later != Placing::Resident, recipe.pools_only_disk && later == Placing::Cpu);
  });
  const bool uploads_caches = recipe.prefill->dense == Placing::Streamed && recipe.host_caches > 0;
  Bytes largest_cache;
  for (const PlacedCache& cache : uploads_caches ? caches_of(workload_, plan) : std::vector<PlacedCache>())
    largest_cache = std::max(largest_cache, cache.on_host ? cache.bytes : Bytes());
  std::optional<FilledPhase> filled = fill_phase(recipe, *recipe.prefill, list, room - largest_cache);
  if (filled) filled->phase.uploads_caches = uploads_caches;
  return filled;
}

// One round serves where the cores take all of the RAM's bandwidth. Otherwise the link can fill the buffer
// while the CPU computes, once in each round.
std::vector<Rounds> RecipeFiller::rounds_to_try(const Recipe& recipe, const PlacedPlan& plan) const {
  const auto layers =
      static_cast<double>(workload_.decoder ? workload_.decoder->layers.size() : ranking_.kernels.size());
  double all = 0;
  double missing = 0;
  for (const TensorBlock& block : ranking_.kernels) {
    const double size = footprint(recipe, block).real();
    all += size;
    if (plan.decode.placings[block.front()] != Placing::Resident) missing += size;
  }
  const StepPace& pace = passes_.at(recipe.micro_batch).pace;
  const double link = machine_.pinned_upload_rate.value / 1e9;
  if (missing == 0 || pace.dense_on_cpu == 0 || link == 0) return {};
  const double cores = all / pace.dense_on_cpu;
  const double spare =
      machine_.ram_rate.value > 0 ? std::clamp(machine_.ram_rate.value / 1e9 - cores, 0.0, link) : link;
  const double beside_cpu = missing * spare / (cores + spare);
  // Of a layer: about what the link carries while the GPU runs one, and the CPU's attention.
  const double meanwhile = link * (pace.gpu + (recipe.host_caches > 0 ? pace.caches_on_cpu : 0)) / all;

  std::vector<Rounds> found;
  for (const double of_layer : {0.03, 0.05, 0.08, 0.12, 0.2, 0.35, 0.6, 1.1, 2.2}) {
    const Bytes buffer = Bytes::rounded(of_layer * all / layers);
    if (of_layer > meanwhile / 3 && of_layer < std::max(4 * meanwhile, 0.15)) found.push_back({1, buffer});
    const double count = std::round(beside_cpu / buffer.real());
    if (count >= 3 && count <= 2 * layers)
      found.push_back({static_cast<std::size_t>(std::min(count, layers)), buffer});
  }
  return found;
}

PlacedPlan RecipeFiller::without_weights(const Recipe& recipe) const {
  PlacedPlan plan{.micro_batch = recipe.micro_batch};
  const std::vector<std::size_t> order = spread_order(ranking_.dense.size() - 1);
  plan.host_caches = {order.end() - static_cast<std::ptrdiff_t>(recipe.host_caches), order.end()};
  if (recipe.decode.experts != Placing::Cached) return plan;
  plan.eviction = recipe.eviction;
  plan.cpu_share = recipe.cpu_share;
  return plan;
}

Bytes RecipeFiller::beside_weights(const Recipe& recipe, const PlacedPlan& plan,
                                   const PassMemory& pass) const {
  const Machine& machine = machine_for(recipe);
  const std::vector<PlacedCache> caches = caches_of(workload_, plan);
  Bytes bytes = machine.context + (machine.caching_allocators ? machine.workspace : Bytes());
  for (const PlacedCache& cache : caches) bytes += cache.on_host ? Bytes() : cache.bytes;
  return bytes + (caches.empty() ? pass.with_caches : pass.activations);
}

Bytes RecipeFiller::host_buffers(const Recipe& recipe, const PlacedPlan& plan) const {
  Bytes bytes = recipe.host_reserve + std::max(passes_.at(recipe.micro_batch).handover, Bytes(1));
  for (const PlacedCache& cache : caches_of(workload_, plan)) bytes += cache.on_host ? cache.bytes : Bytes();
  return bytes;
}

void RecipeFiller::share_with_pool(const Recipe& recipe, FilledRecipe& filled) const {
  PlacedPlan& plan = filled.plan;
  Bytes cached = footprint(recipe, ranking_.single_experts);
  Bytes spare = std::exchange(filled.decode_spare, Bytes());
  Bytes for_layers = Bytes::rounded(spare.real() * (1 - recipe.pool_share));
  Bytes for_cpu;
  if (recipe.pools_only_disk)
    for_cpu = ram_budget(machine_for(recipe)).weights.value_or(Bytes()) - host_buffers(recipe, plan);
  for (const std::size_t layer : spread_order(ranking_.experts.size())) {
    const Bytes bytes = footprint(recipe, ranking_.experts[layer]);
    const bool stays = bytes <= for_layers;
    if ((!stays && (bytes > for_cpu || cached - bytes < spare)) || bytes == cached) break;
    for (const TensorId tensor : ranking_.experts[layer])
      plan.decode.placings[tensor] = stays ? Placing::Resident : Placing::Cpu;
    cached -= bytes;
    (stays ? for_layers : for_cpu) -= bytes;
    if (stays) spare -= bytes;
  }
  plan.pool = std::min(spare, cached);
  filled.decode_spare = spare - plan.pool;
}

std::optional<FilledRecipe> RecipeFiller::fill(const Recipe& recipe, Bytes usable) const {
  FilledRecipe filled{.plan = without_weights(recipe)};
  PlacedPlan& plan = filled.plan;
  const PassNeeds& passes = passes_.at(recipe.micro_batch);
  const Bytes prefill_room = usable - beside_weights(recipe, plan, passes.prefill);
  Bytes decode_room = usable - beside_weights(recipe, plan, passes.decode);
  if (!recipe.prefill) decode_room = std::min(decode_room, prefill_room);

  if (recipe.decode.experts == Placing::Cached)
    decode_room -= ranking_.one_choice;  // for misses that pass through

  auto decode = fill_decode(recipe, plan, decode_room - recipe.decode.reserve);
  if (!decode) return std::nullopt;
  plan.decode = std::move(decode->phase);
  filled.decode_spare = decode->spare;
  filled.holds_dense = decode->holds_dense;
  if (recipe.decode.experts == Placing::Cached) share_with_pool(recipe, filled);
  plan.prefill = plan.decode;
  if (recipe.prefill) {
    auto prefill = fill_prefill(recipe, plan, prefill_room - recipe.prefill->reserve);
    if (!prefill) return std::nullopt;
    plan.prefill = std::move(prefill->phase);
    filled.prefill_spare = prefill->spare;
  }
  choose_weight_homes(workload_, ranking_, ram_budget(machine_for(recipe)), host_buffers(recipe, plan), plan);
  if (recipe.is_live && !std::exchange(plan.homes, {}).empty()) plan.pinned = false;
  return filled;
}

PlacedPlan RecipeFiller::leanest(const Recipe& recipe) const {
  PlacedPlan plan = without_weights(recipe);
  plan.pinned = false;
  plan.prefill = plan.decode =
      fill_phase(recipe, recipe.decode, candidates(recipe, recipe.decode), std::nullopt)->phase;
  return plan;
}

}  // namespace offsim::planning
