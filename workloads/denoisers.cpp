#include "offsim/workloads/denoisers.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <utility>

#include "offsim/core/error.hpp"

namespace offsim {
namespace {

constexpr std::size_t kMostPassesInStep = 4;      // guidance of several kinds together
constexpr std::int64_t kMostAlternations = 1000;  // each is a stage of its own, and none is skipped as steady

// Past the recorded boundaries, or without them, the first denoiser keeps its share.
std::int64_t steps_of_first_denoiser(const Workload& workload, const Stage& first, std::int64_t steps) {
  const std::vector<std::int64_t>& known = workload.first_denoiser_steps;
  if (steps <= std::ssize(known)) return known[steps - 1];
  const std::int64_t part = known.empty() ? std::ssize(first.passes) : known.back();
  const std::int64_t whole = known.empty() ? denoising_passes(workload) : std::ssize(known);
  return (steps * part + whole - 1) / whole;
}

// Repeats its last step.
void resize_stage(Stage& stage, std::int64_t steps, std::int64_t passes_per_step) {
  const auto count = static_cast<std::size_t>(steps * passes_per_step);
  const std::size_t period = std::min(stage.passes.size(), static_cast<std::size_t>(passes_per_step));
  while (stage.passes.size() < count) stage.passes.push_back(stage.passes[stage.passes.size() - period]);
  stage.passes.resize(count);
}

// With a text encoder or a VAE between them, two stages of a denoiser each run all the steps: they are calls
// of the whole pipeline, or chunks of a video.
bool starts_anew(const Workload& workload, std::size_t earlier, std::size_t later) {
  for (std::size_t index = earlier; index < later; ++index) {
    const std::string& name = workload.components[workload.stages[index].component].name;
    if (name.starts_with("text_encoder") || name.starts_with("vae")) return true;
  }
  return false;
}

// The stages of the repeated one's denoiser in its call, if there are several of one length. Otherwise none.
std::vector<std::size_t> equal_stages(const Workload& workload) {
  const Stage& repeated = workload.stages[workload.repeated_stage];
  if (!is_denoiser_name(workload.components[repeated.component].name)) return {};
  std::vector<std::size_t> stages;
  for (std::size_t index = 0; index < workload.stages.size(); ++index) {
    const Stage& stage = workload.stages[index];
    if (stage.call != repeated.call || stage.component != repeated.component) continue;
    if (stage.passes.size() != repeated.passes.size()) return {};
    stages.push_back(index);
  }
  if (stages.size() < 2) stages.clear();
  return stages;
}

// Those stages, if each starts anew.
std::vector<std::size_t> chunk_stages(const Workload& workload) {
  std::vector<std::size_t> chunks = equal_stages(workload);
  for (std::size_t index = 1; index < chunks.size(); ++index) {
    if (!starts_anew(workload, chunks[index - 1], chunks[index])) return {};
  }
  return chunks;
}

// Those stages, if they are short and evenly spaced turns of one denoising.
std::vector<std::size_t> alternating_stages(const Workload& workload) {
  std::vector<std::size_t> turns = equal_stages(workload);
  if (turns.empty() || workload.stages[turns[0]].passes.size() > kMostPassesInStep ||
      starts_anew(workload, turns[0], turns[1]))
    return {};
  for (std::size_t index = 2; index < turns.size(); ++index) {
    if (turns[index] - turns[index - 1] != turns[1] - turns[0]) return {};
  }
  return turns;
}

void number_stages(Workload& workload) {
  std::map<ComponentId, int> seen;
  for (Stage& stage : workload.stages) {
    const int number = ++seen[stage.component];
    const std::string& name = workload.components[stage.component].name;
    stage.name = number == 1 ? name : fmt::format("{}#{}", name, number);
  }
}

// Cuts or repeats the rounds in which the denoiser and its companions take turns. `turns` are of the only
// call.
void resize_rounds(Workload& workload, const std::vector<std::size_t>& turns, std::int64_t passes) {
  const std::vector<Stage> before = std::exchange(workload.stages, {});
  const std::size_t length = turns[1] - turns[0];
  std::size_t lead = 0;  // stages of a round that run before the denoiser
  while (lead + 1 < length && lead < turns[0] &&
         before[turns[0] - lead - 1].component == before[turns[1] - lead - 1].component)
    ++lead;
  const std::size_t first = turns[0] - lead;
  const std::size_t end = std::min(before.size(), first + turns.size() * length);
  const std::int64_t each = std::ssize(before[turns[0]].passes);
  const std::int64_t rounds = (passes + each - 1) / each;
  if (rounds > kMostAlternations) {
    throw InputError(
        fmt::format("{} has {} take turns with other components; give --steps up to the limit of {}",
                    workload.name, before[turns[0]].name, kMostAlternations));
  }
  const auto append = [&](std::size_t from, std::size_t to) {
    for (; from < std::min(to, before.size()); ++from) workload.stages.push_back(before[from]);
  };
  append(0, first);
  for (std::size_t round = 0; round < static_cast<std::size_t>(rounds); ++round) {
    const std::size_t start = first + std::min(round, turns.size() - 1) * length;
    append(start, start + length);
  }
  append(end, before.size());
  number_stages(workload);
}

void resize_chunks(Workload& workload, const std::vector<std::size_t>& chunks, std::int64_t steps,
                   std::int64_t passes_per_step) {
  const std::int64_t most = kMaxSteps / (std::ssize(chunks) * passes_per_step);
  if (steps > most) {
    throw InputError(fmt::format("{} runs its steps {} times; give --steps up to the limit of {}",
                                 workload.name, chunks.size(), most));
  }
  for (const std::size_t chunk : chunks) resize_stage(workload.stages[chunk], steps, passes_per_step);
}

void share_steps(Workload& workload, std::size_t first, std::int64_t steps, std::int64_t passes_per_step) {
  const std::int64_t early = steps_of_first_denoiser(workload, workload.stages[first], steps);
  resize_stage(workload.stages[first], early, passes_per_step);
  resize_stage(workload.stages[first + 1], steps - early, passes_per_step);
  std::erase_if(workload.stages, [](const Stage& stage) { return stage.passes.empty(); });
}

}  // namespace

bool is_denoiser_name(std::string_view component) {
  return component.starts_with("transformer") || component.starts_with("unet");
}

std::vector<std::size_t> denoising_stages(const Workload& workload) {
  if (auto turns = alternating_stages(workload); !turns.empty()) return turns;
  const std::size_t repeated = workload.repeated_stage;
  const auto hands_over = [&](std::size_t first) {
    if (first + 1 >= workload.stages.size() || workload.stages[first].call != workload.stages[first + 1].call)
      return false;
    const std::string& name = workload.components[workload.stages[first].component].name;
    return is_denoiser_name(name) &&
           workload.components[workload.stages[first + 1].component].name == name + "_2";
  };
  if (hands_over(repeated)) return {repeated, repeated + 1};
  if (repeated > 0 && hands_over(repeated - 1)) return {repeated - 1, repeated};
  if (auto chunks = chunk_stages(workload); !chunks.empty()) return chunks;
  return {repeated};
}

bool takes_turns(const Workload& workload) { return !alternating_stages(workload).empty(); }

std::int64_t passes_from_first_step(const Workload& workload) {
  return takes_turns(workload) ? denoising_passes(workload)
                               : std::ssize(workload.stages[workload.repeated_stage].passes);
}

std::int64_t denoising_passes(const Workload& workload) {
  std::int64_t passes = 0;
  for (const std::size_t stage : denoising_stages(workload))
    passes += std::ssize(workload.stages[stage].passes);
  return passes;
}

void set_denoising_steps(Workload& workload, std::int64_t steps, std::int64_t passes_per_step) {
  const std::int64_t passes = (Bytes(steps) * passes_per_step).count();
  if (denoising_stages(workload).size() == 1 || passes < 1 || passes > kMaxSteps)
    return set_steps(workload, passes);

  const std::size_t calls = workload.stages.back().call + 1;
  workload.stages.resize(workload.stages.size() / calls);
  workload.repeated_stage %= workload.stages.size();
  const std::vector<std::size_t> stages = denoising_stages(workload);
  if (takes_turns(workload)) {
    resize_rounds(workload, stages, passes);
  } else if (workload.stages[stages[0]].component == workload.stages[stages[1]].component) {
    resize_chunks(workload, stages, steps, passes_per_step);
  } else {
    share_steps(workload, stages.front(), steps, passes_per_step);
  }
  find_repeated_stage(workload);
  set_calls(workload, static_cast<std::int64_t>(calls));
}

}  // namespace offsim
