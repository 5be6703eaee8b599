// libFuzzer targets for the project's own parsers. FUZZ_TARGET chooses one, and tools/fuzz.sh runs them.
// An input must be refused with an InputError, or give a value that the next step can use.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>
#include <string_view>

#include "offsim/core/csv.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/json.hpp"
#include "offsim/notebooks_export/traces/trace_layout.hpp"
#include "offsim/profiler/analysis/diagnosis.hpp"
#include "offsim/profiler/import/importers.hpp"
#include "offsim/profiler/run_file.hpp"
#include "offsim/schedules/plan/plan_file.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/schedules/varying/varying.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/language/gguf_workload.hpp"
#include "offsim/workloads/language/route_files.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim {
namespace {

constexpr char kOrigin[] = "input";

void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(promise);
}

template <class Work>
void unless_refused(const Work& work) {
  try {
    work();
  } catch (const InputError& error) {
    require(*error.what() != '\0', "a refusal gives its reason");
  }
}

const Workload& sample_workload() {
  static const Workload workload = load_workload(OFFSIM_TEST_DATA "/formats/layers.csv");
  return workload;
}

void predict(const Workload& workload, const Program& program, const Machine& machine = preset("ideal")) {
  require(simulate(workload, program, machine).timing.total >= Nanoseconds(0), "a time is not negative");
}

void use_workload(const Workload& workload) {
  totals(workload);
  for (const char* schedule : {"prefetch", "diffusers:offload_type=leaf_level,use_stream=true"})
    unless_refused([&] { predict(workload, lower(workload, schedule)); });
}

void use_run(const Timeline& run) {
  const std::string text = recorded::format_run(run);
  const TraceLayout layout(run);
  if (run.has_gpu_work()) unless_refused([&] { recorded::diagnose(recorded::Activity(run)); });
  try {
    recorded::parse_run(text, kOrigin);
  } catch (const InputError& error) {
    throw std::logic_error(std::string("a run that was written opens again, but ") + error.what());
  }
}

void fuzz_units(std::string_view text) {
  unless_refused([&] { require(parse_bytes(text, kOrigin) >= Bytes(0), "a size is not negative"); });
  unless_refused([&] { require(parse_byte_rate(text, kOrigin) >= 1, "a rate is positive"); });
  unless_refused([&] { require(parse_duration(text, kOrigin) >= Nanoseconds(0), "a time is not negative"); });
  unless_refused([&] { require(parse_number(text, kOrigin) >= 0, "a number is not negative or NaN"); });
  unless_refused([&] { require(parse_count(text, kOrigin, 0, 9) <= 9, "a count keeps to its limit"); });
  parse_switch(text, kOrigin);
}

void fuzz_csv(std::string_view text) {
  for (const CsvRow& row :
       read_csv(
           text, {"name", "bytes"}, [](const auto& cells) { return !cells[1].empty(); }, kOrigin)
           .rows)
    require(row.cells.size() == 2, "a row has the columns asked for");
}

// nlohmann's own tree is the reference for whatever both accept.
void fuzz_json(std::string_view text) {
  const Json ours = JsonFile(text, kOrigin).root().to_json();
  const Json theirs = Json::parse(text, nullptr, false);
  require(theirs.is_discarded() || ours == theirs, "plain JSON keeps its meaning");
}

void fuzz_schedule(std::string_view text) {
  const std::string file_free(text.substr(0, text.find('/')));
  if (Schedule(file_free).is_plan()) return;
  const std::string first = expand_ranges(file_free).front().text();
  const Program program = lower(sample_workload(), first);
  predict(sample_workload(), program);
}

void fuzz_machine(std::string_view text) {
  static const Program program = lower(sample_workload(), "diffusers:offload_type=leaf_level");
  predict(sample_workload(), program, parse_machine(text, kOrigin));
}

void fuzz_plan(std::string_view text) {
  predict(sample_workload(), lower_plan(sample_workload(), parse_plan(sample_workload(), text, kOrigin)));
}

void fuzz_trace(std::string_view text) {
  InputStream input(text, kOrigin);
  use_run(recorded::import_kineto(input));
}

Workload workload_in_gguf(std::string_view bytes) {
  InputStream input(bytes, kOrigin);
  Workload workload = gguf_workload(parse_gguf_header(input));
  find_mixture(workload);
  return workload;
}

const Workload& sample_mixture() {
  static const Workload workload = workload_in_gguf(read_file(OFFSIM_TEST_DATA "/formats/mixture.gguf"));
  return workload;
}

void use_language_model(Workload workload, std::int64_t steps) {
  set_steps(workload, std::min<std::int64_t>(steps, 4));
  for (const char* schedule : {"llama-cpp:n_gpu_layers=1", "llama-cpp:n_cpu_moe=1,moe_cache_mib=1",
                               "ktransformers", "expert-cache:slots=2,evict=belady"})
    unless_refused([&] { predict(workload, lower(workload, schedule), preset("rtx-4090")); });
}

void fuzz_gguf(std::string_view bytes) {
  const Workload workload = workload_in_gguf(bytes);
  use_workload(workload);
  use_language_model(workload, 2);
}

void fuzz_placement(std::string_view text) {
  const Workload& workload = sample_mixture();
  predict(workload, lower_plan(workload, parse_plan(workload, text, kOrigin)), preset("rtx-4090"));
}

void fuzz_routing(std::string_view text) {
  const auto table = std::make_shared<RouteTable>(parse_routing(text, kOrigin));
  unless_refused([&] {
    Workload workload = sample_mixture();
    draw_routing(workload, {.table = table}, 0);
    use_language_model(workload, table->steps);
  });
  Workload workload = parse_layer_table(
      "name,bytes,compute_ms\nlayers.0.experts.0,9,1\nlayers.0.experts.1,9,1\nlayers.0.experts.2,9,1\n",
      kOrigin);
  set_steps(workload, table->steps);
  draw_routing(workload, {.table = table}, 0);
  predict(workload, lower(workload, "expert-cache:slots=2,evict=belady"));
}

using FuzzTarget = void (*)(std::string_view);

FuzzTarget chosen_target() {
  const std::map<std::string, FuzzTarget> targets{
      {"units", fuzz_units},
      {"csv", fuzz_csv},
      {"json", fuzz_json},
      {"schedule", fuzz_schedule},
      {"machine", fuzz_machine},
      {"plan", fuzz_plan},
      {"placement", fuzz_placement},
      {"trace", fuzz_trace},
      {"gguf", fuzz_gguf},
      {"routing", fuzz_routing},
      {"layers", [](std::string_view text) { use_workload(parse_layer_table(text, kOrigin)); }},
      {"workload", [](std::string_view text) { use_workload(parse_workload(text, kOrigin)); }},
      {"run", [](std::string_view text) { use_run(recorded::parse_run(text, kOrigin)); }}};
  const char* name = std::getenv("FUZZ_TARGET");
  require(name != nullptr && targets.contains(name), "FUZZ_TARGET names a target");
  return targets.at(name);
}

}  // namespace
}  // namespace offsim

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  static const offsim::FuzzTarget target = offsim::chosen_target();
  offsim::unless_refused([&] { target({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
