#include "offsim/workloads/compile/compilation.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace offsim {
namespace {

CompileEvent read_compile_event(const JsonValue& json) {
  static const std::vector<std::string> kKinds(kCompileEventNames.begin(), kCompileEventNames.end());
  constexpr std::int64_t kMostRepeats = 1'000'000'000;  // keeps sums of counts far from overflow
  CompileEvent event{.kind = static_cast<CompileEventKind>(json["kind"].choice(kKinds)),
                     .place = json["place"].text(),
                     .reason = json["reason"].text(),
                     .count = json["count"].integer(1, kMostRepeats),
                     .time = Nanoseconds(json["time_ns"].integer())};
  if (const auto component = json.find("component")) event.component = component->text();
  if (const auto layer = json.find("layer")) event.layer = layer->text();
  return event;
}

const std::vector<std::string> kCompileModes{"eager", "regional", "full"};
const std::vector<std::string> kCompileShapes{"automatic", "dynamic", "static"};
constexpr std::pair<const char*, std::optional<Nanoseconds> CompileSettings::*> kMeasuredTimes[] = {
    {"compile_ns", &CompileSettings::compile_time},
    {"eager_step_ns", &CompileSettings::eager_step},
    {"compiled_step_ns", &CompileSettings::compiled_step}};

}  // namespace

Json compile_settings_json(const CompileSettings& settings) {
  Json json{{"mode", kCompileModes[static_cast<std::size_t>(settings.mode)]},
            {"shapes", kCompileShapes[static_cast<std::size_t>(settings.shapes)]},
            {"components", settings.components},
            {"blocks", settings.blocks},
            {"fullgraph", settings.fullgraph},
            {"warm", settings.warm}};
  for (const auto& [key, member] : kMeasuredTimes) {
    if (settings.*member) json[key] = (settings.*member)->count();
  }
  return json;
}

CompileSettings read_compile_settings(const JsonValue& json) {
  CompileSettings settings{.mode = static_cast<CompileMode>(json["mode"].choice(kCompileModes)),
                           .fullgraph = json["fullgraph"].boolean(),
                           .shapes = static_cast<CompileShapes>(json["shapes"].choice(kCompileShapes)),
                           .warm = json["warm"].boolean()};
  for (const JsonValue& name : json["components"].items()) settings.components.push_back(name.text());
  for (const JsonValue& name : json["blocks"].items()) settings.blocks.push_back(name.text());
  for (const auto& [key, member] : kMeasuredTimes) {
    if (const auto time = json.find(key)) settings.*member = Nanoseconds(time->integer());
  }
  return settings;
}

void read_compilation(const JsonValue& recording, Workload& workload) {
  const auto json = recording.find("compilation");
  if (!json) return;
  CompileObservations observed{.passes = (*json)["passes"].integer()};
  for (const JsonValue& event : (*json)["events"].items())
    observed.events.push_back(read_compile_event(event));
  workload.compilation = std::make_shared<Compilation>(Compilation{.observed = std::move(observed)});
}

std::optional<CompileObservations> observed_compilation(const Workload& workload) {
  if (!workload.compilation) return std::nullopt;
  std::optional<CompileObservations> observed = workload.compilation->observed;
  if (!observed) return std::nullopt;
  std::erase_if(observed->events, [&](const CompileEvent& event) {
    return !event.component.empty() &&
           std::ranges::count(workload.components, event.component, &Component::name) == 0;
  });
  return observed;
}

bool is_compiled(const Workload& workload) {
  return workload.compilation && workload.compilation->settings.mode != CompileMode::Eager;
}

const Workload& eager_workload(const Workload& workload) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): either result lives as long as the argument
  return is_compiled(workload) ? *workload.compilation->eager : workload;
}

const KernelOrigin* compiled_origin(const Workload& workload, KernelId kernel) {
  if (!workload.compilation) return nullptr;
  const Compilation& compilation = *workload.compilation;
  const auto index = static_cast<std::size_t>(kernel.index);
  if (index < compilation.first_kernel) return nullptr;
  const std::size_t offset = index - compilation.first_kernel;
  return offset < compilation.origins.size() ? &compilation.origins[offset] : nullptr;
}

double launch_share(const Workload& workload, KernelId kernel) {
  if (!workload.compilation) return 1;
  const Compilation& compilation = *workload.compilation;
  return static_cast<std::size_t>(kernel.index) < compilation.first_kernel ? 1 : compilation.launch_share;
}

}  // namespace offsim
