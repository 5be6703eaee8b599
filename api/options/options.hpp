#pragma once

#include <optional>
#include <string>
#include <vector>

#include "offsim/api/load.hpp"
#include "offsim/api/options/arguments.hpp"
#include "offsim/api/outputs.hpp"
#include "offsim/api/results.hpp"

// The options that several commands share, and how their text becomes a request.
namespace offsim {
inline namespace api {

inline constexpr char kScheduleOption[] = "-s,--schedule";
inline constexpr char kOutputOption[] = "-o,--output";

Option schedule_option(Arity arity);
Option trace_option();
Option report_option();
Option run_file_option();
// --trace and --report, and with `has_run_file` also -o.
Outputs read_outputs(const Arguments& arguments, bool has_run_file, Context& context);

inline Detail detail_of(const Arguments& arguments) {
  return arguments.wants_json() ? Detail::Full : Detail::Brief;
}

std::optional<std::int64_t> read_count(const Arguments& arguments, const std::string& option,
                                       std::int64_t least, std::int64_t most);
// `parse` takes the text and, for its errors, the option's name.
template <class Parse>
auto read_option(const Arguments& arguments, const std::string& option, Parse parse) {
  const auto text = arguments.get(option);
  return text ? std::optional(parse(*text, option)) : std::nullopt;
}
void refuse_together(const Arguments& arguments, const std::string& one, const std::string& other);

// The options of a workload, then `own`.
std::vector<Option> with_workload_options(std::vector<Option> own);
WorkloadRequest read_workload_request(const Arguments& arguments);
// Refuses any option that describes a workload, since `use` takes the run as it is.
void refuse_workload_options(const Arguments& arguments, std::string_view use);

// The same, then the options that describe the machine.
std::vector<Option> with_workload_and_machine_options(std::vector<Option> own);
MachineRequest read_machine_request(const Arguments& arguments);

// The parts of a workload's options.
std::vector<Option> shape_options();
std::vector<Option> compile_options();
std::vector<Option> varying_options();
void read_shape_options(const Arguments& arguments, WorkloadRequest& request);
void read_compile_options(const Arguments& arguments, WorkloadRequest& request);
void read_varying_options(const Arguments& arguments, WorkloadRequest& request);

struct ShapePoint {
  std::string label;  // the options that vary, as in "--height 512 --weights fp8"; empty if none does
  Arguments arguments;
};
// Every combination of values such as `--height 512|1024` and `--batch 1..4`; at least one.
std::vector<ShapePoint> expand_shapes(const Arguments& arguments);

}  // namespace api
}  // namespace offsim
