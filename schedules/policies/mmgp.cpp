#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <set>
#include <vector>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/policies/mmgp_blocks.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/mover.hpp"
#include "offsim/workloads/machine.hpp"

// mmgp: a budget buys evenly spaced resident blocks, and the others pass through a two-block shuttle.
namespace offsim::mmgp {
namespace {

// From mmgp/offload.py.
constexpr double kMostOfCard = 0.8;
constexpr Bytes kLargestPinnedChunk = kMiB * 256;
constexpr Bytes kSmallestPinnedChunk = kMiB * 64;

// In bytes. None: the whole model is loaded.
std::optional<double> budget_for(const Workload& workload, ComponentId component, const Options& options) {
  double model = 0;  // a tied weight counts for each owner
  for (const ModuleId module : workload.components[component].modules) {
    for (const TensorId tensor : workload.modules[module].tensors)
      model += workload.tensors[tensor].bytes.real();
  }
  std::optional<double> budget;
  if (options.size("budgets") > Bytes(0)) budget = options.size("budgets").real();
  if (options.has("vram") && options.size("workingVRAM") > Bytes(0)) {
    const double left = std::max(1.0, options.size("vram").real() - options.size("workingVRAM").real());
    budget = std::min(budget.value_or(left), left);
  }
  if (budget && *budget > model) budget.reset();
  if (options.has("vram") && budget.value_or(model) > kMostOfCard * options.size("vram").real())
    budget = kMostOfCard * options.size("vram").real();
  return budget;
}

Blocks blocks_under(const Workload& workload, ComponentId component, std::optional<double> budget) {
  return budget ? find_blocks(workload, component)
                : Blocks{divide(workload, component, std::vector<ModuleId>())};
}

bool may_join(const std::string& arriving, const std::string& present) {
  const auto is_text_encoder = [](const std::string& name) {
    return name == "text_encoder" || name == "text_encoder_2";
  };
  return is_text_encoder(arriving) && (is_text_encoder(present) || present == "vae");
}

class BlockLoader : public Mover {
 public:
  BlockLoader(const Target& target, const Blocks& blocks, std::optional<double> budget)
      : Mover(target, blocks.division),
        component_(workload_.components[target.component]),
        active_(target.shared.has_value() ? std::any_cast<Active&>(target.shared)
                                          : target.shared.emplace<Active>()),
        transfer_(stream("copy")),
        pinned_(target.options.flag("pinnedMemory")),
        asynchronous_(target.options.flag("asyncTransfers")),
        chains_(chain_blocks(blocks, asynchronous_ ? budget.value_or(0) : 0)) {
    builder_.load_pretrained(target.component);
  }

  void set_up() {
    if (!pinned_) return;
    for (std::size_t unit = 0; unit <= count(); ++unit) store(unit, Place::PinnedPacked);
    Bytes chunk;
    for (const TensorId tensor : component_.tensors) {
      const Bytes size = workload_.tensors[tensor].bytes;
      if (chunk + size > kLargestPinnedChunk) round_up(std::exchange(chunk, {}));
      chunk += size;
    }
    round_up(chunk);
  }
  void load() {}
  void unload() {}

  void begin_pass(PassId) {
    if (std::ranges::count(active_, this) > 0) return;
    const auto gives_way = [&](const BlockLoader* other) {
      return !may_join(component_.name, other->component_.name);
    };
    if (std::ranges::any_of(active_, gives_way)) {
      for (BlockLoader* other : std::exchange(active_, {})) other->give_way();
      builder_.emit(op::EmptyCache{});
    }
    active_.push_back(this);
    load_now(rest());
    for (std::size_t unit = 0; unit < count(); ++unit) {
      if (chains_.is_preloaded[unit]) load_now(unit);
    }
  }

  // Its test for a prefetched block compares a name that has the model's prefix with one that has not. So a
  // block that has just arrived is uploaded a second time.
  void before_forward(ModuleId module) {
    const auto unit = unit_at(module);
    if (!unit || unit == loaded_ || chains_.is_preloaded[*unit]) return;
    if (const auto previous = std::exchange(loaded_, unit)) drop(*previous);
    load_now(*unit);
    if (asynchronous_ && chains_.next[*unit]) upload_again(*chains_.next[*unit], transfer_);
  }
  void after_forward(ModuleId) {}

  void describe(State& state) const {
    Mover::describe(state);
    state.push_back(static_cast<std::int64_t>(loaded_.value_or(count())));
  }

 private:
  using Active = std::vector<BlockLoader*>;  // the models that are on the device

  // The tensors are packed into chunks, which PyTorch's pinned cache rounds up to a power of two.
  void round_up(Bytes chunk) {
    const auto size = static_cast<std::uint64_t>(std::max(chunk, kSmallestPinnedChunk).count());
    const Bytes unused = Bytes(static_cast<std::int64_t>(std::bit_ceil(size))) - chunk;
    if (chunk == Bytes(0) || unused == Bytes(0)) return;
    builder_.emit(op::Allocate{builder_.declare(
        {.name = "the end of a pinned chunk", .place = Place::PinnedPacked, .bytes = unused})});
  }

  void load_now(std::size_t unit) {
    builder_.work({.hooks = 1});
    upload_again(unit, kComputeStream);
    synchronize();
  }

  void give_way() {
    drop(rest());
    for (std::size_t unit = 0; unit < count(); ++unit) {
      if (chains_.is_preloaded[unit]) drop(unit);
    }
    const auto last = std::exchange(loaded_, std::nullopt);
    if (!last) return;
    drop(*last);
    if (!chains_.next[*last]) return;
    synchronize();
    drop(*chains_.next[*last]);
  }

  const Component& component_;
  Active& active_;
  const StreamId transfer_;
  const bool pinned_;
  const bool asynchronous_;
  const Chains chains_;
  std::optional<std::size_t> loaded_;
};

Hooks hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  const std::optional<double> budget = budget_for(workload, target.component, target.options);
  return hooks_of<BlockLoader>(target, blocks_under(workload, target.component, budget), budget);
}

// The types of the parameters that are not quantised.
std::set<std::string> float_types(const Workload& workload, ComponentId component) {
  std::set<std::string> types;
  for (const TensorId id : workload.components[component].tensors) {
    const Tensor& tensor = workload.tensors[id];
    const bool is_float =
        tensor.dtype == "float32" || tensor.dtype == "float16" || tensor.dtype == "bfloat16";
    if (is_float && tensor.kind == TensorKind::Parameter) types.insert(tensor.dtype);
  }
  return types;
}

void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>& notes) {
  if (options.flag("quantizeTransformer")) {
    throw RejectedOptions(
        "mmgp quantizeTransformer changes the model, not its schedule; use --weights int8 instead");
  }
  for (const ComponentId id : components) {
    if (float_types(workload, id).size() > 1) {
      notes.push_back(
          fmt::format("mmgp needs one type in a model, so it narrows the float32 layers of {}; they are "
                      "counted at their full size",
                      workload.components[id].name));
    }
  }
}

// int8 is quanto's, which mmgp itself applies.
std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  for (const auto& [component, policy, options] : assignments) {
    const Options& first = assignments.front().options;
    if (options.text("asyncTransfers") != first.text("asyncTransfers") ||
        options.size("workingVRAM") != first.size("workingVRAM"))
      return "mmgp takes asyncTransfers and workingVRAM once, for all components";
    const std::set<std::string> types = float_types(workload, component);
    if (types.contains("float16") && types.contains("bfloat16"))
      return "mmgp refuses a model that has both float16 and bfloat16 weights";
  }
  return why_not_loaded({.runtime = "mmgp", .weight_types = {"int8"}, .is_library = true}, workload,
                        assignments);
}

std::string model_id(const Workload& workload, ComponentId component) {
  return python_string(workload.pipeline.empty() ? "transformer" : workload.components[component].name);
}

// By default mmgp turns every float32 weight into bfloat16. This asks for that only where it must.
std::string conversion(const Workload& workload, const std::vector<Assignment>& assignments,
                       PythonCode& code) {
  std::optional<std::string> narrow;
  std::vector<std::string> exemptions;
  for (const Assignment& assignment : assignments) {
    const std::set<std::string> types = float_types(workload, assignment.component);
    if (types.size() > 1) narrow = *types.begin();
    if (types == std::set<std::string>{"float32"})
      exemptions.push_back(python_module(workload, assignment.component) + "._convertWeightsFloatTo = None");
  }
  if (!narrow) return "None";
  code.imports.insert("import torch");
  code.lines.insert(code.lines.end(), exemptions.begin(), exemptions.end());
  return "torch." + *narrow;
}

void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  const auto megabytes = [](const Options& options, const char* name) {
    return options.size(name).real() / kMiB.real();
  };
  const Options& first = assignments.front().options;
  std::vector<std::string> models;
  std::vector<std::string> pinned;
  std::vector<std::string> quantized;
  std::vector<std::string> budgets{fmt::format(R"("*": {})", megabytes(first, "budgets"))};
  for (const auto& [component, policy, options] : assignments) {
    const std::string id = model_id(workload, component);
    models.push_back(id + ": " + python_module(workload, component));
    if (options.flag("pinnedMemory")) pinned.push_back(id);
    if (workload.components[component].quantization.type == "int8") quantized.push_back(id);
    if (options.size("budgets") != first.size("budgets"))
      budgets.push_back(fmt::format("{}: {}", id, megabytes(options, "budgets")));
  }
  const bool is_whole_pipeline = !workload.pipeline.empty() && models.size() == workload.components.size();
  std::string line = fmt::format(
      "offload.all({}, pinnedMemory={}, budgets={{{}}}, asyncTransfers={}, quantizeTransformer=False, "
      "convertWeightsFloatTo={}",
      is_whole_pipeline ? "pipe" : "{" + join(models, ", ") + "}",
      pinned.empty()                   ? "False"
      : pinned.size() == models.size() ? "True"
                                       : "[" + join(pinned, ", ") + "]",
      join(budgets, ", "), first.flag("asyncTransfers") ? "True" : "False",
      conversion(workload, assignments, code));
  if (megabytes(first, "workingVRAM") > 0)
    line += fmt::format(", workingVRAM={}", megabytes(first, "workingVRAM"));
  if (!quantized.empty()) line += ", extraModelsToQuantize=[" + join(quantized, ", ") + "]";
  if (!pinned.empty()) line += ", perc_reserved_mem_max=1";  // or it stops pinning at half of the RAM
  code.imports.insert("from mmgp import offload");
  code.lines.push_back(line + ")");
}

std::string flags(const Workload& workload, const Options& options) {
  PythonCode code;
  python(workload, assigned_to_all(workload, options), code);
  return join(code.lines, "\n");
}

// A list's only streamed block is its own next one, and is overwritten while it runs.
bool races(const Chains& chains) {
  for (std::size_t unit = 0; unit < chains.next.size(); ++unit) {
    if (chains.next[unit] == unit) return true;
  }
  return false;
}

std::vector<Dial> dials(const Workload& workload, const Machine& machine) {
  constexpr std::int64_t kMostSettings = 256;
  const Blocks blocks = find_blocks(workload, main_component(workload));
  const Bytes whole = all_bytes(blocks.division);
  double most = (whole + kMiB).real();
  if (machine.device_memory) most = std::min(most, kMostOfCard * machine.device_memory->real());
  const std::int64_t last = std::min(2 * std::ssize(blocks.division.units) + 1, kMostSettings);
  std::vector<std::int64_t> budgets;  // in MiB, each of which keeps other blocks than the one before
  std::optional<std::vector<bool>> kept;
  for (std::int64_t index = 0; index <= last; ++index) {
    const double share = static_cast<double>(index) / static_cast<double>(last);
    const Bytes budget =
        kMiB * std::max<std::int64_t>(1, std::llround(std::ceil(most / kMiB.real() * share)));
    const Chains chains = chain_blocks(blocks, std::min(budget.real(), most));
    if (budget <= whole && (races(chains) || std::exchange(kept, chains.is_preloaded) == chains.is_preloaded))
      continue;
    budgets.push_back(budget.count() / kMiB.count());
  }
  const auto dial = [](const std::vector<std::int64_t>& settings, const char* more, Dial::Worth worth) {
    const auto at = [=](std::int64_t index) {
      return Setting{fmt::format("mmgp:budgets={},{}", settings[index], more), kMiB * settings[index]};
    };
    return Dial{std::ssize(settings) - 1, at, worth};
  };
  using enum Dial::Worth;
  // Without prefetching no block is kept, but none is uploaded twice.
  std::vector<Dial> found{dial({1}, "pinnedMemory=true,asyncTransfers=false", Always),
                          dial({1}, "pinnedMemory=false,asyncTransfers=false", LastResort)};
  if (budgets.empty()) return found;
  found.push_back(dial(budgets, "pinnedMemory=true", Always));
  found.push_back(dial(budgets, "pinnedMemory=false", LastResort));
  return found;
}

OptionSpec megabytes_option(std::string name, std::string help, std::vector<std::string> aliases = {}) {
  return {.name = std::move(name),
          .kind = OptionKind::Size,
          .default_value = "0",
          .help = std::move(help),
          .aliases = std::move(aliases),
          .unit = kMiB};
}

}  // namespace
}  // namespace offsim::mmgp

namespace offsim {

Policy mmgp_policy() {
  return {
      .name = "mmgp",
      .help = "mmgp: a budget buys evenly spaced resident blocks; a device-wide wait before each other one",
      .options = {mmgp::megabytes_option("budgets",
                                         "Device memory for each model's weights, in MiB; 0 loads it whole",
                                         {"budget"}),
                  switch_option("pinnedMemory", false, "Keep the models in pinned memory"),
                  switch_option("asyncTransfers", true, "Fetch the next block while this one runs"),
                  mmgp::megabytes_option("workingVRAM", "Device memory that the budget must leave, in MiB"),
                  switch_option("quantizeTransformer", false,
                                "Must stay false; --weights gives quantised models"),
                  {.name = "vram",
                   .kind = OptionKind::Size,
                   .help = "The card's memory, of which a budget is at most 80%",
                   .from_machine = FromMachine::DeviceMemory}},
      .settle = mmgp::settle,
      .hooks = mmgp::hooks,
      .python = mmgp::python,
      .flags = mmgp::flags,
      .dials = mmgp::dials,
      .runtime = {"mmgp", "3.8.2", true},
      .cannot_run = mmgp::cannot_run};
}

}  // namespace offsim
