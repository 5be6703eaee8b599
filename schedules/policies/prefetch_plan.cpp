#include "offsim/schedules/policies/prefetch_plan.hpp"

#include <algorithm>
#include <optional>
#include <set>

#include "offsim/schedules/module_tree.hpp"
#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/varying/varying.hpp"

namespace offsim::prefetch {
namespace {

using IsBlock = Table<ModuleId, bool>;

struct Call {
  ModuleId block;
  std::size_t entry = 0;
  std::size_t exit = 0;
  std::vector<TensorId> reads;
};

struct PassCalls {
  std::vector<Call> calls;  // of outermost blocks
  std::vector<TensorId> other_reads;
};

PassCalls calls_in(const Pass& pass, const IsBlock& blocks) {
  PassCalls found;
  std::size_t boundary = 0;
  std::size_t depth = 0;  // inside the running block
  for (const Step& each : pass.steps) {
    if (const auto* enter = std::get_if<step::Enter>(&each)) {
      if (depth == 0 && blocks[enter->module]) found.calls.push_back({enter->module, boundary});
      if (depth > 0 || blocks[enter->module]) ++depth;
      ++boundary;
    } else if (std::holds_alternative<step::Exit>(each)) {
      if (depth == 1) found.calls.back().exit = boundary;
      if (depth > 0) --depth;
      ++boundary;
    } else if (const auto* run = std::get_if<step::Run>(&each)) {
      std::vector<TensorId>& reads = depth > 0 ? found.calls.back().reads : found.other_reads;
      reads.insert(reads.end(), run->reads.begin(), run->reads.end());
    }
  }
  return found;
}

// A tensor is streamed if a block owns it and only streamed blocks read it.
Table<TensorId, bool> find_streamed(const Workload& workload, const IsBlock& blocks,
                                    const std::vector<PassCalls>& passes, std::size_t resident_blocks) {
  Table<TensorId, bool> streamed(workload.tensors.size(), false);
  for (const ModuleId block : blocks.ids()) {
    if (!blocks[block]) continue;
    walk_modules(workload, block, [&](ModuleId module) {
      for (const TensorId tensor : workload.modules[module].tensors) streamed[tensor] = true;
      return true;
    });
  }
  IsBlock resident(blocks.size(), false);
  for (const PassCalls& pass : passes) {
    for (const TensorId tensor : pass.other_reads) streamed[tensor] = false;
    for (const Call& call : pass.calls) {
      if (!resident[call.block]) {
        if (resident_blocks == 0) continue;
        --resident_blocks;
        resident[call.block] = true;
      }
      for (const TensorId tensor : call.reads) streamed[tensor] = false;
    }
  }
  return streamed;
}

PassPlan plan_pass(const PassCalls& pass, const Table<TensorId, bool>& streamed,
                   std::size_t blocks_per_group) {
  PassPlan plan{.resident = pass.other_reads};
  std::set<ModuleId> members;
  std::vector<TensorId> needed;
  for (const Call& call : pass.calls) {
    needed.clear();
    for (const TensorId tensor : call.reads) {
      if (streamed[tensor]) {
        needed.push_back(tensor);
      } else {
        plan.resident.push_back(tensor);
      }
    }
    if (needed.empty()) continue;
    if (plan.groups.empty() || (members.size() == blocks_per_group && !members.contains(call.block))) {
      plan.groups.push_back({.first_entry = call.entry});
      members.clear();
    }
    members.insert(call.block);
    Group& group = plan.groups.back();
    group.last_exit = call.exit;
    group.tensors.insert(group.tensors.end(), needed.begin(), needed.end());
  }
  for (Group& group : plan.groups) sort_distinct(group.tensors);
  sort_distinct(plan.resident);
  return plan;
}

// For each call of `pass`, where the same call begins in `full`; none if `full` lacks a call or a read.
std::optional<std::vector<std::size_t>> entries_within(const PassCalls& pass, const PassCalls& full) {
  const auto includes = [](std::vector<TensorId> all, const std::vector<TensorId>& some) {
    std::ranges::sort(all);
    return std::ranges::all_of(some,
                               [&](TensorId tensor) { return std::ranges::binary_search(all, tensor); });
  };
  if (full.calls.empty() || !includes(full.other_reads, pass.other_reads)) return std::nullopt;
  std::vector<std::size_t> entries;
  auto match = full.calls.begin();
  for (const Call& call : pass.calls) {
    match = std::ranges::find(match, full.calls.end(), call.block, &Call::block);
    if (match == full.calls.end() || !includes(match->reads, call.reads)) return std::nullopt;
    entries.push_back((match++)->entry);
  }
  return entries;
}

// The groups of the full pass, placed at the calls that this pass makes of them.
PassPlan follow_plan(PassPlan plan, const PassCalls& pass, const std::vector<std::size_t>& entries) {
  std::size_t call = 0;
  for (Group& group : plan.groups) {
    while (call < entries.size() && entries[call] < group.first_entry) ++call;
    const std::size_t first = call;
    while (call < entries.size() && entries[call] < group.last_exit) ++call;
    group.skipped = call == first;
    if (group.skipped) continue;
    group.first_entry = pass.calls[first].entry;
    group.last_exit = pass.calls[call - 1].exit;
  }
  return plan;
}

// Where a pass's path is not known beforehand, everything that it may need is prefetched. That is the
// workload's first pass to hold all of it.
std::map<PassId, PassPlan> plan_without_foresight(const Workload& workload, const std::vector<PassId>& passes,
                                                  const IsBlock& blocks, std::size_t blocks_per_group,
                                                  std::size_t resident_blocks) {
  struct Followed {
    PassCalls calls;
    std::size_t full = 0;
    std::vector<std::size_t> entries;
  };
  std::vector<PassCalls> fulls;
  std::map<PassId, Followed> followed;
  const std::set<PassId> wanted(passes.begin(), passes.end());
  for (const PassId pass : workload.passes.ids()) {
    Followed own{.calls = calls_in(workload.passes[pass], blocks)};
    if (own.calls.calls.empty() && !wanted.contains(pass)) continue;
    std::optional<std::vector<std::size_t>> entries;
    for (; own.full < fulls.size(); ++own.full) {
      entries = entries_within(own.calls, fulls[own.full]);
      if (entries) break;
    }
    if (!entries) {
      fulls.push_back(own.calls);
      entries = entries_within(own.calls, own.calls);
    }
    own.entries = entries.value_or(std::vector<std::size_t>());
    if (wanted.contains(pass)) followed[pass] = std::move(own);
  }
  const Table<TensorId, bool> streamed = find_streamed(workload, blocks, fulls, resident_blocks);
  std::map<PassId, PassPlan> plans;
  for (const auto& [pass, own] : followed)
    plans[pass] = follow_plan(plan_pass(fulls[own.full], streamed, blocks_per_group), own.calls, own.entries);
  return plans;
}

}  // namespace

std::map<PassId, PassPlan> plan_passes(const Workload& workload, ComponentId component,
                                       std::size_t blocks_per_group, std::size_t resident_blocks) {
  const std::vector<PassId> passes = passes_of(workload, component);
  IsBlock blocks(workload.modules.size(), false);
  for (const ModuleId block : end_to_end(find_block_lists(workload, component))) blocks[block] = true;
  if (is_decided_at_run_time(workload))
    return plan_without_foresight(workload, passes, blocks, blocks_per_group, resident_blocks);
  std::vector<PassCalls> calls;
  calls.reserve(passes.size());
  for (const PassId pass : passes) calls.push_back(calls_in(workload.passes[pass], blocks));
  const Table<TensorId, bool> streamed = find_streamed(workload, blocks, calls, resident_blocks);

  std::map<PassId, PassPlan> plans;
  for (std::size_t index = 0; index < passes.size(); ++index) {
    plans[passes[index]] = plan_pass(calls[index], streamed, blocks_per_group);
  }
  return plans;
}

}  // namespace offsim::prefetch
