#include "offsim/schedules/varying/varying.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

namespace offsim {
namespace {

constexpr char kPathSetting[] = "path";
constexpr char kDecidedAtRunTime[] = "decided at run time";

std::mt19937_64 seeded_engine(std::uint32_t seed, Dice::Purpose purpose) {
  std::seed_seq sequence{seed, static_cast<std::uint32_t>(purpose)};
  return std::mt19937_64(sequence);
}

}  // namespace

Dice::Dice(std::uint32_t seed, Purpose purpose) : engine_(seeded_engine(seed, purpose)) {}

double Dice::roll() {
  constexpr int kMantissaBits = 53;
  return std::ldexp(static_cast<double>(engine_() >> (64 - kMantissaBits)), -kMantissaBits);
}

bool is_decided_at_run_time(const Workload& workload) {
  const auto setting = workload.settings.find(kPathSetting);
  return setting != workload.settings.end() && setting->second == kDecidedAtRunTime;
}

void mark_decided_at_run_time(Workload& workload) { workload.settings[kPathSetting] = kDecidedAtRunTime; }

void mark_skipped(const Pass& pass, StepRange range, std::vector<bool>& skipped) {
  std::vector<std::size_t> entries;
  std::unordered_map<std::int32_t, std::size_t> allocations;
  for (std::size_t at = range.begin; at < range.end; ++at) {
    const Overloaded mark{[&](const step::Enter&) { entries.push_back(at); },
                          [&](const step::Exit&) {
                            if (entries.empty()) return;
                            skipped[entries.back()] = skipped[at] = true;
                            entries.pop_back();
                          },
                          [&](const step::Allocate& allocate) { allocations[allocate.slot] = at; },
                          [&](const step::Free& free) {
                            if (const auto allocation = allocations.extract(free.slot))
                              skipped[allocation.mapped()] = skipped[at] = true;
                          },
                          [&](const auto&) { skipped[at] = true; }};
    std::visit(mark, pass.steps[at]);
  }
}

std::int32_t first_unused_slot(const Pass& pass) {
  std::int32_t unused = 0;
  for (const Step& each : pass.steps) {
    if (const auto* allocate = std::get_if<step::Allocate>(&each))
      unused = std::max(unused, allocate->slot + 1);
  }
  return unused;
}

}  // namespace offsim
