#include "offsim/schedules/varying/routing_sites.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <set>
#include <utility>

#include "offsim/core/error.hpp"
#include "offsim/schedules/module_tree.hpp"
#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/language/expert_lists.hpp"

namespace offsim::routing {
namespace {

// A product's shape is batch, m, n, k.
bool is_shaped_product(const Kernel& kernel) {
  return kernel.kind == KernelKind::Matmul && kernel.shape.size() == 4;
}

std::int64_t scaled(std::int64_t value, double ratio) {
  return Bytes::rounded(static_cast<double>(value) * ratio).count();
}

Kernel with_more_rows(Kernel kernel, double ratio) {
  kernel.flops = scaled(kernel.flops, ratio);
  double traffic = ratio;
  if (is_shaped_product(kernel)) {
    // The weights are read whatever the rows.
    const auto size = [&](std::size_t axis) { return static_cast<double>(kernel.shape[axis]); };
    const double rows = size(1) * (size(2) + size(3));
    const double weights = size(2) * size(3);
    if (rows + weights > 0) traffic = (rows * ratio + weights) / (rows + weights);
  }
  kernel.bytes = Bytes(scaled(kernel.bytes.count(), traffic));
  if (!kernel.shape.empty()) {
    std::int64_t& rows = kernel.shape[is_shaped_product(kernel) ? 1 : 0];
    rows = std::max<std::int64_t>(1, scaled(rows, ratio));
  }
  return kernel;
}

// A copy of a call has slots of its own, and frees them all.
void append_extra_call(const std::vector<Step>& call, std::int32_t first_slot, Pass& pass) {
  std::set<std::int32_t> alive;
  for (Step each : call) {
    if (auto* allocate = std::get_if<step::Allocate>(&each)) alive.insert(allocate->slot += first_slot);
    if (auto* free = std::get_if<step::Free>(&each)) {
      free->slot += first_slot;
      if (alive.erase(free->slot) == 0) continue;
    }
    pass.steps.push_back(std::move(each));
  }
  for (const std::int32_t slot : alive) pass.steps.emplace_back(step::Free{slot});
}

}  // namespace

Rerouter::Rerouter(Workload& workload) : workload_(workload) {
  for (const ModuleId id : workload.modules.ids()) {
    const Module& list = workload.modules[id];
    if (!is_expert_list(workload, id)) continue;
    for (std::size_t index = 0; index < list.children.size(); ++index)
      places_.try_emplace(list.children[index], id, index);
  }
}

std::vector<Site> Rerouter::sites_in(const Pass& pass) const {
  std::vector<Site> sites;
  std::size_t depth = 0;  // inside an expert
  const auto begin_call = [&](ModuleId expert, std::size_t at) {
    const auto place = places_.at(expert);
    const bool goes_on = !sites.empty() && sites.back().list == place.first &&
                         places_.at(sites.back().calls.back().expert).second < place.second;
    if (!goes_on) sites.push_back({.list = place.first});
    sites.back().calls.push_back({.expert = expert, .steps = {.begin = at}});
  };
  for (std::size_t at = 0; at < pass.steps.size(); ++at) {
    const Step& each = pass.steps[at];
    if (const auto* enter = std::get_if<step::Enter>(&each)) {
      if (depth == 0 && !places_.contains(enter->module)) continue;
      if (depth++ == 0) begin_call(enter->module, at);
    }
    if (depth == 0) continue;
    ExpertCall& call = sites.back().calls.back();
    if (std::holds_alternative<step::Exit>(each) && --depth == 0) call.steps.end = at + 1;
    if (const auto* run = std::get_if<step::Run>(&each); run != nullptr && call.tokens == 0) {
      const Kernel& kernel = workload_.kernels[run->kernel];
      if (is_shaped_product(kernel)) call.tokens = kernel.shape[1];
    }
  }
  return sites;
}

Pass Rerouter::reroute(const Pass& pass, const std::vector<Site>& sites, const std::vector<Loads>& loads) {
  Pass result{.entry = pass.entry};
  std::vector<bool> skipped(pass.steps.size(), false);
  std::size_t copied = 0;
  const auto copy_until = [&](std::size_t end) {
    for (; copied < end; ++copied) {
      if (!skipped[copied]) result.steps.push_back(pass.steps[copied]);
    }
  };
  const std::int32_t spare_slot = first_unused_slot(pass);
  for (std::size_t index = 0; index < sites.size(); ++index) {
    const Site& site = sites[index];
    const std::vector<ModuleId>& experts = workload_.modules[site.list].children;
    const ExpertCall& busiest = *std::ranges::max_element(site.calls, {}, &ExpertCall::tokens);
    // The chosen experts take the places of the recorded calls in turn. Any more follow the last.
    std::size_t taken = 0;
    for (std::size_t member = 0; member < experts.size(); ++member) {
      const std::int64_t tokens = loads[index][member];
      if (tokens == kIdle) continue;
      // An expert's own call is the best model of it, unless it had no tokens.
      const auto own = std::ranges::find(site.calls, experts[member], &ExpertCall::expert);
      const bool has_own = own != site.calls.end() && (own->tokens > 0 || busiest.tokens == 0);
      const ExpertCall& model = has_own ? *own : busiest;
      const ExpertCall* place = taken < site.calls.size() ? &site.calls[taken++] : nullptr;
      std::vector<Step> call = call_as(pass, model, experts[member], tokens);
      if (place == &model) {
        copy_until(place->steps.begin);
        std::ranges::move(call, std::back_inserter(result.steps));
        copied = place->steps.end;
        continue;
      }
      if (place != nullptr) copy_until(place->steps.begin);
      append_extra_call(call, spare_slot, result);
      if (place == nullptr) continue;
      mark_skipped(pass, place->steps, skipped);
      copy_until(place->steps.end);
    }
    for (; taken < site.calls.size(); ++taken) mark_skipped(pass, site.calls[taken].steps, skipped);
  }
  copy_until(pass.steps.size());
  return result;
}

const Rerouter::Counterparts& Rerouter::counterparts(ModuleId from, ModuleId to) {
  const auto [entry, added] = counterparts_.try_emplace({from, to});
  if (!added) return entry->second;
  const std::vector<ModuleId> ours = parents_first(workload_, from);
  const std::vector<ModuleId> theirs = parents_first(workload_, to);
  const auto tensor_count = [&](ModuleId id) { return workload_.modules[id].tensors.size(); };
  if (!std::ranges::equal(ours, theirs, {}, tensor_count, tensor_count)) {
    throw InputError(fmt::format(
        "--routing: {} is not always called, and is not built like {}; record passes that call every expert",
        workload_.modules[to].name, workload_.modules[from].name));
  }
  for (std::size_t index = 0; index < ours.size(); ++index) {
    entry->second.modules[ours[index]] = theirs[index];
    for (std::size_t tensor = 0; tensor < tensor_count(ours[index]); ++tensor) {
      entry->second.tensors[workload_.modules[ours[index]].tensors[tensor]] =
          workload_.modules[theirs[index]].tensors[tensor];
    }
  }
  return entry->second;
}

std::vector<Step> Rerouter::call_as(const Pass& pass, const ExpertCall& call, ModuleId expert,
                                    std::int64_t tokens) {
  const Counterparts& other = counterparts(call.expert, expert);
  const auto translate = [](auto& id, const auto& table) {
    if (const auto found = table.find(id); found != table.end()) id = found->second;
  };
  std::vector<Step> steps(pass.steps.begin() + static_cast<std::ptrdiff_t>(call.steps.begin),
                          pass.steps.begin() + static_cast<std::ptrdiff_t>(call.steps.end));
  const double ratio = call.tokens > 0 ? static_cast<double>(tokens) / static_cast<double>(call.tokens) : 1;
  // Converting a weight takes the same for any tokens. Going backwards, each allocation follows its kernel.
  bool follows_tokens = true;
  const Overloaded adapt{
      [&](step::Enter& enter) { translate(enter.module, other.modules); },
      [&](step::Exit& exit) { translate(exit.module, other.modules); },
      [&](step::Run& run) {
        follows_tokens = run.reads.empty() || workload_.kernels[run.kernel].kind != KernelKind::Elementwise;
        for (TensorId& tensor : run.reads) translate(tensor, other.tensors);
        if (follows_tokens && call.tokens > 0 && tokens != call.tokens)
          run.kernel = kernel_for(run.kernel, call.tokens, tokens);
      },
      [&](step::Allocate& allocate) {
        if (follows_tokens)
          allocate.bytes = Bytes(std::max<std::int64_t>(1, scaled(allocate.bytes.count(), ratio)));
      },
      [](auto&) {}};
  std::for_each(steps.rbegin(), steps.rend(), [&](Step& each) { std::visit(adapt, each); });
  return steps;
}

KernelId Rerouter::kernel_for(KernelId id, std::int64_t recorded_tokens, std::int64_t tokens) {
  const auto [entry, added] = kernels_.try_emplace({id, recorded_tokens, tokens});
  if (!added) return entry->second;
  Kernel recorded = workload_.kernels[id];
  const std::optional<Nanoseconds> measured = std::exchange(recorded.measured, std::nullopt);
  Kernel kernel =
      with_more_rows(recorded, static_cast<double>(tokens) / static_cast<double>(recorded_tokens));
  if (tokens == 0) kernel.bytes = Bytes(0);
  if (measured) {
    // A measured time changes as the estimate does.
    static const Machine reference = preset("rtx-4090");
    kernel.measured = Nanoseconds::rounded(measured->real() * kernel_time(kernel, reference).real() /
                                           kernel_time(recorded, reference).real());
  }
  return entry->second = workload_.kernels.add(std::move(kernel));
}

}  // namespace offsim::routing
