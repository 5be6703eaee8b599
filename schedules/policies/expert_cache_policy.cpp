#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/schedules/language/expert_cache.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/workloads/language/routes.hpp"

namespace offsim::expert_caching {
namespace {

constexpr std::int64_t kMostLayersAhead = 16;
// Left free by a size that is taken from the machine, for the allocator's rounding and cuBLAS's workspace.
constexpr double kFreeShareOfMemory = 0.03;
constexpr double kFreeShareOfActivations = 0.25;

// In the order of their enumerations.
std::vector<std::string> evictions() {
  return {"lru", "lfu", "static", "belady", "aged", "halving", "counted"};
}
std::vector<std::string> splits() { return {"share", "cheaper", "balanced"}; }

template <class Enumeration>
Enumeration named(const std::vector<std::string>& names, const std::string& name) {
  return static_cast<Enumeration>(std::ranges::find(names, name) - names.begin());
}

std::vector<OptionSpec> options() {
  const auto number = [](std::string name, std::string usual, std::int64_t most, std::string help) {
    return OptionSpec{std::move(name), OptionKind::Number, std::move(usual), std::move(help), 0, most};
  };
  OptionSpec slots =
      count_option("slots", "", 0, 1'000'000'000, "Experts that it holds, of all layers together");
  slots.when_unset = "by size";
  return {
      slots,
      {.name = "size", .kind = OptionKind::Size, .help = "In place of slots", .when_unset = "by memory"},
      {.name = "memory",
       .kind = OptionKind::Size,
       .help = "Without either: device memory that the model and the cache may fill",
       .from_machine = FromMachine::FreeMemory},
      switch_option("per_layer", false, "Each layer has a pool of its own, with an equal part"),
      choice_option("evict", evictions(), "Which expert leaves; belady looks ahead, and aged is llama.cpp's"),
      number("cpu_share", "0", 1,
             "Of the misses in decoding, the share that the CPU runs once the pool is full"),
      choice_option("split", splits(), "Which misses the CPU runs: by cpu_share, or by upload_cost"),
      number("upload_cost", "10", 1'000'000,
             "An upload's time over that of one token of one expert on the CPU"),
      {.name = "prefetch",
       .kind = OptionKind::Text,
       .default_value = "0",
       .help = "Layers ahead whose experts are guessed and uploaded; true is 1",
       .choices = {"true"}},
      number("accuracy", "0.8", 1, "The chance that a guess one layer ahead is right"),
      switch_option("copy_back", false, "An evicted expert is copied to the host"),
      switch_option("overlap", true, "The GPU runs hits during uploads and while the CPU computes")};
}

std::int32_t layers_ahead(const std::string& text) {
  const bool is_count = text.find_first_of("0123456789") != std::string::npos;
  if (!is_count) return parse_switch(text, "expert-cache prefetch") ? 1 : 0;
  return static_cast<std::int32_t>(parse_count(text, "expert-cache prefetch", 0, kMostLayersAhead));
}

bool has_experts(const Workload& workload, ComponentId component) {
  const std::vector<ModuleId>& modules = workload.components[component].modules;
  return workload.mixture && std::ranges::any_of(workload.mixture->layers, [&](const ExpertLayer& layer) {
           return std::ranges::count(modules, layer.module) > 0;
         });
}

// What the other weights, the activations and the cache's own buffers leave.
Bytes size_within(const Workload& workload, ExpertCacheSettings settings, const Options& options) {
  Bytes experts;
  Bytes buffers;
  for (const ExpertLayer& layer : workload.mixture->layers) {
    for (std::int32_t expert = 0; expert < layer.experts; ++expert)
      experts += expert_bytes(workload, layer, expert);
  }
  if (!options.has("memory")) return experts;
  Bytes activations;
  for (const ComponentId component : workload.components.ids())
    activations = std::max(activations, peak_activations(workload, component));
  const Bytes room = Bytes::rounded(options.size("memory").real() * (1 - kFreeShareOfMemory) -
                                    activations.real() * (1 + kFreeShareOfActivations)) -
                     (totals(workload).weight_bytes - experts);
  // A smaller cache may need more buffers.
  for (int round = 0; round < 3; ++round) {
    settings.size = std::clamp(room - buffers, Bytes(0), experts);
    if (settings.size > kMiB && settings.size < experts)
      settings.size = kMiB * (settings.size.count() / kMiB.count());
    Placement placement = experts_cached(workload);
    add_expert_cache(placement, workload, settings);
    if (placement.decode.expert_pool <= room) break;
    buffers = placement.decode.expert_pool - settings.size;
  }
  return settings.size;
}

void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>& notes) {
  if (options.has("slots") && options.has("size"))
    throw RejectedOptions("expert-cache: slots and size contradict each other; give one");
  if (options.text("split") != "share" && options.number("cpu_share") > 0)
    throw RejectedOptions("expert-cache: cpu_share goes with split=share; leave one out");
  options.set("prefetch", std::to_string(layers_ahead(options.text("prefetch"))));
  const Options given = options;
  options.unset("memory");
  if (std::ranges::none_of(components, [&](ComponentId id) { return has_experts(workload, id); })) {
    notes.emplace_back("expert-cache finds no experts here, so every weight is resident");
    return;
  }
  if (!options.has("slots") && !options.has("size"))
    options.set("size", spell_size(size_within(workload, expert_cache_settings(options), given)));
  if (has_fused_experts(workload) && workload.mixture->routes->table() == nullptr &&
      !has_assumed_routing(workload))
    notes.emplace_back(
        "expert-cache's hits are those of routing that is drawn; --routing FILE gives real routing");
  if (options.count("prefetch") > 0) {
    notes.push_back(
        fmt::format("expert-cache assumes that a guess one layer ahead is right with a chance of {}; "
                    "accuracy sets that",
                    options.text("accuracy")));
  }
}

Hooks hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  if (!has_experts(workload, target.component)) return find_policy("resident").hooks(target);
  ExpertCacheSettings settings = expert_cache_settings(target.options);
  const std::vector<ModuleId>& modules = workload.components[target.component].modules;
  for (const ExpertLayer& layer : workload.mixture->layers)
    settings.layers.push_back(std::ranges::count(modules, layer.module) > 0);
  if (settings.looks_ahead()) target.builder.mark_looked_ahead();
  Placement placement = experts_cached(workload);
  add_expert_cache(placement, workload, settings);
  return placed_hooks(target, std::move(placement));
}

}  // namespace
}  // namespace offsim::expert_caching

namespace offsim {

ExpertCacheSettings expert_cache_settings(const Options& options) {
  using namespace expert_caching;
  using enum ExpertCacheSettings::Pools;
  return {.size = options.has("size") ? options.size("size") : Bytes(0),
          .slots = options.has("slots") ? std::optional(options.count("slots")) : std::nullopt,
          .pools = options.flag("per_layer") ? PerLayer : One,
          .eviction = named<Eviction>(evictions(), options.text("evict")),
          .cpu_share = options.number("cpu_share"),
          .overlaps = options.flag("overlap"),
          .split = named<CpuSplit>(splits(), options.text("split")),
          .upload_cost = options.number("upload_cost"),
          .cpu_in_turn = !options.flag("overlap"),
          .copies_back = options.flag("copy_back"),
          .prefetch = layers_ahead(options.text("prefetch")),
          .accuracy = options.number("accuracy")};
}

Policy expert_cache_policy() {
  return {.name = "expert-cache",
          .help = "A pool of experts on the device, which follows the routers; all else is resident",
          .options = expert_caching::options(),
          .settle = expert_caching::settle,
          .hooks = expert_caching::hooks};
}

}  // namespace offsim
