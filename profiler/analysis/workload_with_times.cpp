#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/analysis/layer_paths.hpp"
#include "offsim/profiler/analysis/run_workload.hpp"
#include "offsim/workloads/kernel_cost.hpp"

namespace offsim::recorded {
namespace {

// Finds a model's modules by the names that a trace gives them.
class ModuleNames {
 public:
  ModuleNames(const Workload& model, const LayerCalls& layers) {
    for (const Component& component : model.components) {
      for (const ModuleId id : component.modules) {
        const std::string& name = model.modules[id].name;
        by_name_[name.empty() ? component.name : component.name + "." + name] = id;
        // A name that two components have means neither.
        if (!by_name_.try_emplace(name, id).second && !name.empty()) by_name_[name] = {};
      }
    }
    number_by_class(model, layers);
  }

  // A trace's name may lie under a wrapper that the model lacks, as in "module.blocks.3".
  [[nodiscard]] ModuleId find(std::string name) const {
    for (;;) {
      if (const auto found = by_name_.find(name); found != by_name_.end()) return found->second;
      const std::size_t dot = name.find('.');
      if (dot == std::string::npos) return {};
      name.erase(0, dot + 1);
    }
  }

 private:
  // Numbers agree only if the trace and the model call equally many modules of the class.
  void number_by_class(const Workload& model, const LayerCalls& layers) {
    std::map<std::string, std::set<std::size_t>> traced;
    for (const LayerCall& call : layers.calls) {
      if (const auto numbered = split_number(call.name)) traced[numbered->kind].insert(numbered->number);
    }
    std::map<std::string, std::vector<ModuleId>> called;
    std::set<ModuleId> seen;
    for (const Pass& pass : model.passes) {
      for (const Step& step : pass.steps) {
        const auto* enter = std::get_if<step::Enter>(&step);
        if (enter && seen.insert(enter->module).second) {
          called[model.modules[enter->module].class_name].push_back(enter->module);
        }
      }
    }
    for (const auto& [kind, modules] : called) {
      if (traced[kind].size() != modules.size()) continue;
      auto module = modules.begin();
      for (const std::size_t number : traced[kind])
        by_name_.try_emplace(fmt::format("{}_{}", kind, number), *module++);
    }
  }

  std::map<std::string, ModuleId> by_name_;
};

// The mean GPU time of a call of each module that the trace has, without that of such modules inside it.
std::map<ModuleId, double> own_times(const Activity& activity, const Workload& model,
                                     std::string_view origin) {
  const LayerCalls layers = require_layers(activity, origin);
  const ModuleNames names(model, layers);
  Table<LayerCallId, LayerCallId> matched_call;  // itself, or the nearest around it
  Table<LayerCallId, ModuleId> modules;
  for (const LayerCallId id : layers.calls.ids()) {
    const LayerCall& call = layers.calls[id];
    modules.add(names.find(call.name));
    matched_call.add(modules.back().valid() ? id
                     : call.parent.valid()  ? matched_call[call.parent]
                                            : LayerCallId());
  }
  Table<LayerCallId, Nanoseconds> times(layers.calls.size());
  Nanoseconds all, matched;
  CallId last_call;
  for (const OperationId id : activity.operations().ids()) {
    if (!layers.owner[id].valid() || activity[id].crosses_link()) continue;
    all += activity[id].duration();
    last_call = activity[id].call;
    if (const LayerCallId call = matched_call[layers.owner[id]]; call.valid()) {
      times[call] += activity[id].duration();
      matched += activity[id].duration();
    }
  }
  if (matched == Nanoseconds() || matched * 2 < all) {
    throw InputError(
        fmt::format("{}: layers that {} also has hold only {:.0f}% of the layers' GPU time (the first is "
                    "{}); give --model a recording of the same model",
                    origin, model.name, 100 * matched.real() / std::max(1.0, all.real()),
                    quote(layers.calls.front().name)));
  }
  // A trace may end before the work of its last calls ran.
  std::map<ModuleId, std::vector<double>> samples;
  for (const LayerCallId id : layers.calls.ids()) {
    if (modules[id].valid() && layers.calls[id].start <= activity.run().calls[last_call].start) {
      samples[modules[id]].push_back(times[id].real());
    }
  }
  std::map<ModuleId, double> means;
  for (const auto& [module, each] : samples) {
    for (const double time : each) means[module] += time / static_cast<double>(each.size());
  }
  return means;
}

// Shares a module's time among its kernels in the proportion of their estimates.
class KernelTimer {
 public:
  KernelTimer(Workload& model, std::map<ModuleId, double> times) : model_(model), times_(std::move(times)) {}

  void retime(Pass& pass) {
    std::vector<Step> steps;
    std::vector<std::vector<std::size_t>> open;  // the kernels of each timed module that is being called
    for (Step& step : pass.steps) {
      const auto* enter = std::get_if<step::Enter>(&step);
      const auto* exit = std::get_if<step::Exit>(&step);
      if (enter && times_.contains(enter->module)) {
        open.emplace_back();
      } else if (exit && times_.contains(exit->module)) {
        share(times_.at(exit->module), open.back(), steps);
        open.pop_back();
      } else if (std::holds_alternative<step::Run>(step)) {
        ++(open.empty() ? untimed_ : timed_);
        if (!open.empty()) open.back().push_back(steps.size());
      }
      steps.push_back(std::move(step));
    }
    pass.steps = std::move(steps);
  }

  [[nodiscard]] std::string summary() const {
    return fmt::format("{} of the model's {} kernels have the trace's times, as means for each module{}",
                       timed_, timed_ + untimed_, untimed_ > 0 ? "; the others are estimated" : "");
  }

 private:
  void share(double time, const std::vector<std::size_t>& kernels, std::vector<Step>& steps) {
    if (kernels.empty() && time > 0) {
      steps.emplace_back(
          step::Run{model_.kernels.add(
                        {.op = "traced kernels", .dtype = "uint8", .measured = Nanoseconds::rounded(time)}),
                    {}});
    }
    const auto estimate = [&](std::size_t index) {
      return 1 + kernel_time(model_.kernels[std::get<step::Run>(steps[index]).kernel], proportions_).real();
    };
    double total = 0;
    for (const std::size_t index : kernels) total += estimate(index);
    for (const std::size_t index : kernels) {
      KernelId& id = std::get<step::Run>(steps[index]).kernel;
      offsim::Kernel kernel = model_.kernels[id];
      kernel.measured = Nanoseconds::rounded(time * estimate(index) / total);
      id = model_.kernels.add(std::move(kernel));
    }
  }

  Workload& model_;
  std::map<ModuleId, double> times_;
  Machine proportions_ = preset("h100");
  std::int64_t timed_ = 0, untimed_ = 0;
};

}  // namespace

Workload workload_with_times(const Activity& activity, Workload model, std::string_view origin) {
  KernelTimer timer(model, own_times(activity, model, origin));
  for (Pass& pass : model.passes) timer.retime(pass);
  model.assumptions.push_back(timer.summary());
  return model;
}

}  // namespace offsim::recorded
