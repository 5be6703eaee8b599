#include <fmt/format.h>

#include <algorithm>

#include "offsim/api/options/options.hpp"
#include "offsim/core/text.hpp"

namespace offsim {
inline namespace api {
namespace {

CompileMode parse_compile_mode(std::string_view text) {
  const std::vector<std::string> names{"eager", "regional", "full"};
  const auto found = std::ranges::find(names, lowercase(trim(text)));
  if (found == names.end()) throw unknown_name("--compile mode", text, names);
  return static_cast<CompileMode>(found - names.begin());
}

// A progress bar's 5.13it/s or 1.9s/it, or a duration. A bare number could be either.
Nanoseconds parse_step_speed(std::string_view text, const std::string& option) {
  const std::string speed = lowercase(trim(text));
  Nanoseconds step;
  if (speed.ends_with("it/s")) {
    const double rate = parse_number(speed.substr(0, speed.rfind("it/s")), option);
    if (rate > 0) step = from_seconds(1 / rate);
  } else if (speed.find_first_not_of("0123456789.") != std::string::npos) {
    step = parse_duration(speed.ends_with("/it") ? speed.substr(0, speed.rfind("/it")) : speed, option);
  }
  if (step > Nanoseconds(0)) return step;
  throw InputError(fmt::format("{} is {}; give a speed above zero with its unit, such as 5.1it/s or 195ms",
                               option, quote(text)));
}

void refuse_compile_contradictions(const Arguments& arguments, CompileMode mode) {
  for (const Option& option : compile_options()) {
    if (mode == CompileMode::Eager && option.name != "--compile" && arguments.has(option.name)) {
      throw InputError(fmt::format("{} needs --compile regional or --compile full", option.name));
    }
  }
  if (mode == CompileMode::Full && arguments.has("--compile-blocks")) {
    throw InputError("--compile-blocks needs --compile regional");
  }
  if (arguments.has("--eager-speed") && !arguments.has("--compiled-speed")) {
    throw InputError(
        "--eager-speed needs --compiled-speed; to set the eager time alone, use --resident-time");
  }
  refuse_together(arguments, "--dynamic", "--static-shapes");
  refuse_together(arguments, "--compiled-speed", "--resident-time");
  refuse_together(arguments, "--compiled-speed", "--compute-scale");
}

}  // namespace

std::vector<Option> compile_options() {
  return {{"--compile", "torch.compile: eager (default), regional or full", Arity::Optional, "MODE"},
          {"--compile-components", "What is compiled (default: the repeated stage's component)",
           Arity::Optional, "A,B"},
          {"--compile-blocks", "The classes that regional compiles (default: the repeated blocks)",
           Arity::Optional, "A,B"},
          {"--fullgraph", "Refuse a schedule whose hooks break the graph", Arity::Flag},
          {"--dynamic", "dynamic=True: no recompile for a new shape", Arity::Flag},
          {"--static-shapes", "dynamic=False: a recompile for every new shape", Arity::Flag},
          {"--precompiled", "Leave compile time out of the run, as a warm benchmark does", Arity::Flag},
          {"--compile-time", "The measured time of the first compilation, as 22min", Arity::Optional, "TIME"},
          {"--compiled-speed", "The measured compiled speed without offloading, as 5.13it/s or 195ms",
           Arity::Optional, "SPEED"},
          {"--eager-speed", "The measured eager speed to compare it with", Arity::Optional, "SPEED"}};
}

void read_compile_options(const Arguments& arguments, WorkloadRequest& request) {
  CompileSettings settings{.mode = parse_compile_mode(arguments.get("--compile").value_or("eager")),
                           .fullgraph = arguments.has("--fullgraph"),
                           .warm = arguments.has("--precompiled")};
  refuse_compile_contradictions(arguments, settings.mode);
  if (const auto names = arguments.get("--compile-components")) settings.components = split(*names, ',');
  if (const auto names = arguments.get("--compile-blocks")) settings.blocks = split(*names, ',');
  if (arguments.has("--dynamic")) settings.shapes = CompileShapes::Dynamic;
  if (arguments.has("--static-shapes")) settings.shapes = CompileShapes::Static;
  settings.compile_time = read_option(arguments, "--compile-time", parse_duration);
  settings.compiled_step = read_option(arguments, "--compiled-speed", parse_step_speed);
  settings.eager_step = read_option(arguments, "--eager-speed", parse_step_speed);
  if (arguments.has("--compile")) request.compile = settings;
}

}  // namespace api
}  // namespace offsim
