#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <limits>
#include <map>
#include <set>
#include <vector>

#include "offsim/core/text.hpp"
#include "offsim/schedules/module_tree.hpp"
#include "offsim/schedules/policies/model_support.hpp"
#include "offsim/schedules/policies/mover.hpp"

// DeepSpeed's ZeRO stage 3 on one GPU: each parameter is fetched for its module, in a traced order.
namespace offsim::zero_inference {
namespace {

constexpr std::int64_t kUnlimited = std::numeric_limits<std::int64_t>::max();
constexpr std::size_t kMostFetchEvents = 2;  // __max_ongoing_fetch_events in the parameter coordinator
constexpr std::int64_t kDefaultSwapBuffer = 100'000'000;  // offload_param.buffer_size, in elements

// The parameters that each module's hooks fetch; nothing for a module without hooks.
using Fetched = Table<ModuleId, std::optional<std::vector<TensorId>>>;

Fetched fetched_by_hooks(const Workload& workload, ComponentId component) {
  Fetched fetched(workload.modules.size());
  walk_modules(workload, workload.components[component].root, [&](ModuleId id) {
    const std::string& name = workload.modules[id].class_name;
    const bool is_whole = name == "MixtralSparseMoeBlock" || name == "Qwen2MoeSparseMoeBlock" ||
                          name == "Qwen3MoeSparseMoeBlock";  // DeepSpeed's default "leaf modules"
    std::vector<TensorId>& own = fetched[id].emplace();
    for (const ModuleId part : is_whole ? parents_first(workload, id) : std::vector{id}) {
      std::ranges::copy_if(workload.modules[part].tensors, std::back_inserter(own), [&](TensorId tensor) {
        return workload.tensors[tensor].kind == TensorKind::Parameter;
      });
    }
    return !is_whole;
  });
  return fetched;
}

// One unit for each parameter. A parameter may have several owners, of which one must be running at a read.
Division division_of(const Workload& workload, ComponentId component, const Fetched& fetched) {
  Table<TensorId, bool> stays(workload.tensors.size(), false);
  Table<TensorId, int> running_owners(workload.tensors.size(), 0);
  for (const TensorId id : workload.components[component].tensors)
    stays[id] = workload.tensors[id].kind != TensorKind::Parameter;
  Division division;
  const auto count = [&](ModuleId module, int change) {
    if (!fetched[module]) return;
    for (const TensorId tensor : *fetched[module]) running_owners[tensor] += change;
  };
  const Overloaded follow{[&](const step::Enter& enter) { count(enter.module, 1); },
                          [&](const step::Exit& exit) { count(exit.module, -1); },
                          [&](const step::Run& run) {
                            for (const TensorId tensor : run.reads) {
                              if (stays[tensor] || running_owners[tensor] > 0) continue;
                              stays[tensor] = true;
                              division.stray = tensor;
                            }
                          },
                          [](const auto&) {}};
  for (const PassId pass : passes_of(workload, component)) {
    for (const Step& each : workload.passes[pass].steps) std::visit(follow, each);
  }
  for (const TensorId tensor : workload.components[component].tensors) {
    Unit& unit = stays[tensor] ? division.rest : division.units.emplace_back();
    unit.tensors.push_back(tensor);
    unit.bytes += workload.tensors[tensor].bytes;
  }
  return division;
}

// A pass as the coordinator records it. A step is the entry into a module.
struct Trace {
  std::vector<ModuleId> modules;
  std::vector<std::size_t> first_use{0};           // for each step, and for the end
  std::vector<std::int64_t> elements_before{0};    // likewise
  std::vector<std::size_t> uses;                   // units
  std::vector<std::vector<std::size_t>> steps_of;  // each unit
};

class Coordinator : public Mover {
 public:
  Coordinator(const Target& target, const Fetched& fetched)
      : Mover(target, division_of(target.builder.workload(), target.component, fetched)),
        side_(stream("copy")),
        home_(target.options.text("device") == "nvme" ? Place::Disk
              : target.options.flag("pin_memory")     ? Place::Pinned
                                                      : Place::Pageable),
        bucket_(target.options.count("stage3_prefetch_bucket_size")),
        most_live_(target.options.count("stage3_max_live_parameters")),
        reuse_distance_(target.options.count("stage3_max_reuse_distance")),
        own_(workload_.modules.size()),
        parameters_(count()) {
    const std::int64_t small = target.options.count("stage3_param_persistence_threshold");
    std::int64_t room = target.options.count("stage3_model_persistence_threshold");
    Table<TensorId, std::optional<std::size_t>> unit_of(workload_.tensors.size());
    for (std::size_t unit = 0; unit < count(); ++unit) {
      unit_of[division().units[unit].tensors.front()] = unit;
      parameters_[unit].persists = elements(unit) <= std::min(small, room);
      if (parameters_[unit].persists) room -= elements(unit);
    }
    for (const ModuleId module : workload_.components[target.component].modules) {
      if (!fetched[module]) continue;
      std::vector<std::size_t>& own = own_[module].emplace();
      for (const TensorId tensor : *fetched[module]) {
        if (unit_of[tensor] && std::ranges::count(own, *unit_of[tensor]) == 0)
          own.push_back(*unit_of[tensor]);
      }
    }
    for (EventId& event : events_) event = builder_.new_event();
    builder_.load_pretrained(target.component);
  }

  void set_up() {
    keep_for_good(rest());
    for (std::size_t unit = 0; unit < count(); ++unit) {
      // zero.Init copies each parameter into a partition of its own, even an unpinned one.
      for (Piece& piece : pieces(unit)) {
        piece.host = builder_.host_copy(piece.host, piece.tensors, home_);
        // See open_file in csrc/aio/common/deepspeed_aio_common.cpp.
        if (home_ == Place::Disk) builder_.mark_uncached(piece.host->buffer);
      }
    }
  }
  void load() {}
  void unload() {}

  // Only `forward` starts a step, so a VAE's `decode` is never traced.
  void begin_pass(PassId pass) {
    if (workload_.passes[pass].entry != "forward") return;
    release_prefetched();
    if (!traced_.valid())
      builder_.emit(op::HostWaitStream{kComputeStream});  // it compares traces between ranks
    if (!traced_.valid() && recording_.valid()) trace_ = trace_of(traced_ = recording_);
    recording_ = traced_.valid() ? PassId() : pass;
    step_ = queue_ = 0;
    live_ = 0;
  }

  void before_forward(ModuleId module) {
    if (!own_[module]) return;
    builder_.work({.hooks = 1});
    if (traced_.valid() && (step_ == trace_.modules.size() || trace_.modules[step_] != module)) {
      traced_ = PassId();
      release_prefetched();
    }
    ++requests_;
    for (const std::size_t unit : *own_[module]) fetch(unit);
    for (const std::size_t unit : *own_[module]) {
      ++parameters_[unit].users;
      if (parameters_[unit].request) wait_for(unit);
    }
    wait_stream(kComputeStream, side_);
    if (!traced_.valid()) return;
    queue_ = std::max(queue_, trace_.first_use[++step_]);
    const std::int64_t until = live_ + std::min(bucket_, most_live_ - std::max<std::int64_t>(live_, 0));
    ++requests_;
    while (queue_ < trace_.uses.size() && live_ < until) fetch(trace_.uses[queue_++]);
  }

  void after_forward(ModuleId module) {
    if (!own_[module]) return;
    for (const std::size_t unit : *own_[module]) {
      --parameters_[unit].users;
      if (!traced_.valid() || !(parameters_[unit].persists || is_needed_soon(unit))) release(unit);
    }
  }

  void describe(State& state) const {
    Mover::describe(state);
    state.insert(state.end(), {traced_.index, recording_.index});
    for (const Parameter& parameter : parameters_) state.push_back(parameter.request ? 1 : 0);
    for (const Mark& mark : marks_)
      state.insert(state.end(), {mark.event.index, mark.copies > copies_ended_ ? 1 : 0});
  }

 private:
  struct Parameter {
    bool persists = false;
    int users = 0;
    std::optional<std::int64_t> request;  // that brought it, until a module asks for it
  };
  // An event on the side stream, after so many copies.
  struct Mark {
    EventId event;
    std::int64_t copies = 0;
  };

  [[nodiscard]] std::int64_t elements(std::size_t unit) const {
    return workload_.tensors[division().units[unit].tensors.front()].elements;
  }

  [[nodiscard]] Trace trace_of(PassId pass) const {
    Trace trace{.steps_of = std::vector<std::vector<std::size_t>>(count())};
    for (const Step& each : workload_.passes[pass].steps) {
      const auto* enter = std::get_if<step::Enter>(&each);
      if (enter == nullptr || !own_[enter->module]) continue;
      std::int64_t passed = trace.elements_before.back();
      for (const std::size_t unit : *own_[enter->module]) {
        trace.steps_of[unit].push_back(trace.modules.size());
        trace.uses.push_back(unit);
        passed += elements(unit);
      }
      trace.modules.push_back(enter->module);
      trace.first_use.push_back(trace.uses.size());
      trace.elements_before.push_back(passed);
    }
    return trace;
  }

  // Within the reuse distance, or by a later step that the prefetching has reached.
  [[nodiscard]] bool is_needed_soon(std::size_t unit) const {
    const auto next = std::ranges::lower_bound(trace_.steps_of[unit], step_);
    if (next == trace_.steps_of[unit].end()) return false;
    return trace_.elements_before[*next] - trace_.elements_before[step_] < reuse_distance_ ||
           (*next > step_ && trace_.first_use[*next] < queue_);
  }

  void fetch(std::size_t unit) {
    if (present(unit)) return;
    upload(unit, side_);
    ++copies_;
    parameters_[unit].request = requests_;
    live_ += elements(unit);
  }

  // The first use of anything in a request makes the host wait for the whole side stream.
  void complete(std::size_t unit) {
    if (!completed_.insert(*std::exchange(parameters_[unit].request, std::nullopt)).second) return;
    builder_.emit(op::HostWaitStream{side_});
    copies_ended_ = copies_;
  }

  void wait_for(std::size_t unit) {
    while (!marks_.empty() && marks_.front().copies <= copies_ended_) marks_.pop_front();
    if (marks_.size() > kMostFetchEvents) {
      builder_.emit(op::HostWaitEvent{marks_.front().event});
      copies_ended_ = marks_.front().copies;
      marks_.pop_front();
    }
    complete(unit);
    const EventId unused = *std::ranges::find_if(
        events_, [&](EventId event) { return std::ranges::count(marks_, event, &Mark::event) == 0; });
    builder_.emit(op::RecordEvent{unused, side_});
    marks_.push_back({unused, copies_});
  }

  void release(std::size_t unit) {
    if (parameters_[unit].users > 0 || !present(unit)) return;
    record_stream(unit, kComputeStream);
    drop(unit);
    live_ -= elements(unit);
  }

  void release_prefetched() {
    for (std::size_t unit = 0; unit < count(); ++unit) {
      if (!parameters_[unit].request) continue;
      complete(unit);
      release(unit);
    }
    completed_.clear();
  }

  const StreamId side_;
  const Place home_;
  const std::int64_t bucket_;  // these three count elements
  const std::int64_t most_live_;
  const std::int64_t reuse_distance_;
  Table<ModuleId, std::optional<std::vector<std::size_t>>> own_;
  std::array<EventId, kMostFetchEvents + 1> events_;

  std::vector<Parameter> parameters_;
  PassId recording_;
  PassId traced_;  // none until a pass is recorded, and again once a pass departs from it
  Trace trace_;
  std::size_t step_ = 0;
  std::size_t queue_ = 0;
  std::int64_t live_ = 0;  // counted from the start of the pass
  std::int64_t requests_ = 0;
  std::set<std::int64_t> completed_;
  std::int64_t copies_ = 0;
  std::int64_t copies_ended_ = 0;  // as far as the host knows
  std::deque<Mark> marks_;
};

Hooks hooks(const Target& target) {
  return hooks_of<Coordinator>(target, fetched_by_hooks(target.builder.workload(), target.component));
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  return why_not_loaded({.runtime = "DeepSpeed", .is_library = true}, workload, assignments);
}

const Tensor* largest_tensor(const Workload& workload, ComponentId component) {
  const std::vector<TensorId>& tensors = workload.components[component].tensors;
  if (tensors.empty()) return nullptr;
  return &workload.tensors[std::ranges::max(tensors, {},
                                            [&](TensorId id) { return workload.tensors[id].elements; })];
}

// JSON and Python differ only in how they spell truth.
std::string config_text(const Workload& workload, ComponentId component, const Options& options,
                        const char* yes, const char* no) {
  const Tensor* largest = largest_tensor(workload, component);
  const std::string type = largest == nullptr ? "" : largest->dtype;
  std::string text = R"({"train_micro_batch_size_per_gpu": 1, )";
  if (type == "bfloat16" || type == "float16")
    text += fmt::format(R"("{}": {{"enabled": {}}}, )", type == "float16" ? "fp16" : "bf16", yes);
  text +=
      fmt::format(R"("zero_optimization": {{"stage": 3, "offload_param": {{"device": "{}", "pin_memory": {})",
                  options.text("device"), options.flag("pin_memory") ? yes : no);
  if (options.text("device") == "nvme") {
    text += fmt::format(R"(, "nvme_path": "offload", "buffer_size": {})",
                        std::max(kDefaultSwapBuffer, largest == nullptr ? 0 : largest->elements));
  }
  // Its own linear function, which is on by default, saves memory only in training and runs more kernels.
  text += fmt::format(R"(}}, "memory_efficient_linear": {})", no);
  for (const char* name :
       {"stage3_prefetch_bucket_size", "stage3_max_live_parameters", "stage3_max_reuse_distance",
        "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"}) {
    if (options.count(name) < kUnlimited) text += fmt::format(R"(, "{}": {})", name, options.text(name));
  }
  return text + "}}";
}

std::string flags(const Workload& workload, const Options& options) {
  return config_text(workload, main_component(workload), options, "true", "false");
}

// Without zero.Init, `initialize` first puts the whole model on the device. After it, `cuda` moves the
// buffers.
void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  code.imports.insert("import deepspeed");
  code.lines.emplace_back("# Start the script with: deepspeed --num_gpus 1 SCRIPT");
  std::map<std::string, std::vector<std::string>> modules_with;
  for (const auto& [component, policy, options] : assignments)
    modules_with[config_text(workload, component, options, "True", "False")].push_back(
        python_module(workload, component));
  for (const auto& [config, modules] : modules_with) {
    code.lines.push_back("config = " + config);
    const bool is_one = modules.size() == 1;
    if (!is_one) code.lines.push_back("for module in (" + join(modules, ", ") + "):");
    code.lines.push_back(
        fmt::format("{0}deepspeed.zero.Init(module={1}, config_dict_or_path=config)\n"
                    "{0}deepspeed.initialize(model={1}.cuda(), config=config)",
                    is_one ? "" : "    ", is_one ? modules.front() : "module"));
  }
}

// Spare memory is used by calling every parameter small, and limiting how many elements persist.
std::vector<Dial> dials(const Workload& workload, const Machine&) {
  constexpr std::int64_t kSettings = 128;
  const ComponentId main = main_component(workload);
  const Totals whole = totals(workload, main);
  const std::int64_t largest = whole.tensors > 0 ? largest_tensor(workload, main)->elements : 1;
  std::int64_t matrix = 1;  // the largest in a block: an embedding can be ten times that
  for (const Unit& block : divide(workload, main, main_blocks(workload, main)).units) {
    for (const TensorId tensor : block.tensors) matrix = std::max(matrix, workload.tensors[tensor].elements);
  }
  const std::int64_t layer = matrix + matrix / 16;  // with its bias and the norms beside it
  const double element_bytes =
      whole.weight_bytes.real() / static_cast<double>(std::max<std::int64_t>(1, whole.parameters));
  const std::int64_t last = std::clamp<std::int64_t>(whole.tensors, 1, kSettings);
  std::vector<std::string> denoisers;
  for (const ComponentId id : denoisers_among(workload, workload.components.ids()))
    denoisers.push_back(workload.components[id].name);
  const bool alone = workload.components.size() == 1;

  // The first parameters persist. A threshold below the largest matrix streams that one from every block,
  // which gives the kernels of the first blocks some copies to hide.
  const auto dial = [&](const char* home, std::int64_t most_live, std::int64_t threshold, Dial::Worth worth) {
    const auto at = [=](std::int64_t index) {
      const std::int64_t persistent =
          index == last ? whole.parameters : (whole.parameters + last - 1) / last * index;
      const std::string common =
          fmt::format("zero-inference:{},prefetch_bucket_size={},max_live_parameters={}", home,
                      most_live > 0 ? layer : 0, most_live);
      const std::string own = fmt::format("{},param_persistence_threshold={},model_persistence_threshold={}",
                                          common, threshold, persistent / std::ssize(denoisers));
      std::string schedule = alone ? own : common;
      for (std::size_t each = 0; !alone && each < denoisers.size(); ++each)
        schedule += fmt::format(";{}={}", denoisers[each], own);
      const std::int64_t held = std::min(whole.parameters, persistent + most_live + largest);
      return Setting{schedule, Bytes::rounded(element_bytes * static_cast<double>(held))};
    };
    return Dial{last, at, worth};
  };
  using enum Dial::Worth;
  const char* const pinned = "pin_memory=true";
  // With half a matrix live, it fetches ahead only beside small parameters, which leaves most room to
  // persist.
  return {dial(pinned, layer, largest, Always),       dial(pinned, 2 * layer, matrix - 1, Always),
          dial(pinned, layer / 2, largest, Always),   dial(pinned, 4 * layer, largest, IfCheap),
          dial(pinned, 0, largest, IfCheap),          dial(pinned, 2 * layer, largest, IfCheap),
          dial(pinned, 8 * layer, largest, IfCheap),  dial("pin_memory=false", 0, largest, LastResort),
          dial("device=nvme", 0, largest, LastResort)};
}

OptionSpec elements_option(const std::string& name, std::int64_t default_value, std::string help) {
  return count_option("stage3_" + name, std::to_string(default_value), 0, kUnlimited, std::move(help),
                      {name});
}

}  // namespace
}  // namespace offsim::zero_inference

namespace offsim {

Policy zero_inference_policy() {
  using zero_inference::elements_option;
  return {.name = "zero-inference",
          .help = "DeepSpeed ZeRO-Inference: each module's parameters are fetched in a traced order",
          .options =
              {choice_option("device", {"cpu", "nvme"}, "Where parameters wait", {"offload_param.device"}),
               switch_option("pin_memory", true, "Keep them in pinned memory", {"offload_param.pin_memory"}),
               elements_option("prefetch_bucket_size", 50'000'000, "Elements requested ahead at each module"),
               elements_option("max_live_parameters", 1'000'000'000,
                               "Elements on the device at which prefetch stops"),
               elements_option("max_reuse_distance", 1'000'000'000,
                               "A parameter stays if it is used again within this many elements"),
               elements_option("param_persistence_threshold", 100'000,
                               "Parameters of up to this many elements stay on the device"),
               elements_option("model_persistence_threshold", zero_inference::kUnlimited,
                               "Cap on the elements of those parameters")},
          .hooks = zero_inference::hooks,
          .python = zero_inference::python,
          .flags = zero_inference::flags,
          .dials = zero_inference::dials,
          .runtime = {"DeepSpeed", "0.20.4", true},
          .cannot_run = zero_inference::cannot_run};
}

}  // namespace offsim
