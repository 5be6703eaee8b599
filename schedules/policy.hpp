#pragma once

#include <any>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "offsim/schedules/options.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/weights.hpp"

// What a policy provides.
namespace offsim {

struct PassStart {
  PassId pass;
  PassId next;  // none at the end of the stage
  bool first_of_stage = false;
  std::int32_t variant = 0;  // see Hooks::variants
  std::size_t stage = 0;
  std::size_t index = 0;  // in the stage
};

// What a policy does to one component. Any hook may be left empty.
// Passes in a steady cycle are not lowered again, so `describe` must add whatever the hooks carry
// from one pass to the next, other than the places of the weights.
struct Hooks {
  std::function<void()> set_up;
  std::function<void(const Stage&)> begin_stage;
  std::function<void(const PassStart&)> begin_pass;
  // For a runtime that decides where each kernel runs: emits the whole pass, and the next two do not fire.
  std::function<void(const PassStart&)> emit_pass;
  std::function<void(ModuleId)> before_forward;
  std::function<void(ModuleId)> after_forward;
  std::function<void()> end_stage;
  std::function<void()> end_run;
  std::function<void(State&)> describe;
  // For a policy that knows beforehand in which passes it acts alike: those get equal numbers.
  std::function<std::vector<std::int32_t>(const Stage&)> variants;
};

struct Policy;

struct Assignment {
  ComponentId component;
  const Policy* policy = nullptr;
  Options options;
};

struct Target {
  Builder& builder;
  Weights& weights;
  ComponentId component;
  const Options& options;
  const std::vector<Assignment>& peers;  // every component under this policy, this one included
  std::any& shared;  // between those components, for the policy to fill; it must own no Storage
};

struct PythonCode {
  std::set<std::string> imports;
  std::vector<std::string> lines;
};

// Whose hooks a policy installs. The two libraries refuse to share a pipeline.
enum class Library : std::uint8_t { None, Diffusers, Accelerate };

struct Setting {
  std::string schedule;
  Bytes weights;  // about the most that the repeated stage's component holds on the device
};

// One way of trading memory for speed: settings 0 to `last`, which hold ever more on the device.
struct Dial {
  std::int64_t last = 0;
  std::function<Setting(std::int64_t)> at;
  enum class Worth : std::uint8_t {
    Always,
    IfCheap,     // seldom the best, so tried only on small workloads
    LastResort,  // saves RAM or the last of device memory: tried when no other dial fits
  } worth = Worth::Always;
};

// The program whose offloader a policy models. All empty for a schedule of offsim's or the user's own.
struct Runtime {
  std::string name;      // as its users write it: "vLLM"
  std::string version;   // the release or commit that the policy follows
  bool was_run = false;  // its real code was run and compared; otherwise it was only read
};

struct Policy {
  std::string name;
  std::string help;
  std::vector<OptionSpec> options;
  Library library = Library::None;
  // Optional: rejects what the runtime rejects, and replaces values with those that take effect.
  void (*settle)(const Workload&, const std::vector<ComponentId>&, Options&,
                 std::vector<std::string>& notes) = nullptr;
  std::function<Hooks(const Target&)> hooks;
  // Optional: the code that puts these components under the policy.
  void (*python)(const Workload&, const std::vector<Assignment>&, PythonCode&) = nullptr;
  // Optional: the options as the runtime itself takes them.
  std::string (*flags)(const Workload&, const Options&) = nullptr;
  // Optional: what the default sweep turns to find the policy's best setting.
  std::vector<Dial> (*dials)(const Workload&, const Machine&) = nullptr;
  Runtime runtime;
  // Optional: why the runtime cannot load these components, with their weight types, in the mode modelled.
  // The schedule can still be studied, but gets no `python` or `flags`.
  std::optional<std::string> (*cannot_run)(const Workload&, const std::vector<Assignment>&) = nullptr;
  // Optional: false for other kinds of model or card, which the default sweep then leaves it out of. Without
  // it, the policy offloads PyTorch's modules, and so applies to any workload but ggml's kernels.
  bool (*applies_to)(const Workload&, const Machine&) = nullptr;
  // Each dial is one setting, which the policy has worked out to fit the machine. Tuning only picks one.
  bool solves_dials = false;
};

bool applies_to(const Policy& policy, const Workload& workload, const Machine& machine);

// Makes the policy's name a schedule for every function. Call it before any work starts on other threads.
void register_policy(Policy policy);

std::vector<Policy> built_in_policies();
const std::deque<Policy>& all_policies();
const Policy& find_policy(std::string_view name);

// For a policy's `python`: a string literal, and `model` or `pipe.vae`.
std::string python_string(std::string_view text);
std::string python_module(const Workload& workload, ComponentId component);

}  // namespace offsim
