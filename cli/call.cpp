#include "call.hpp"

#include <algorithm>
#include <new>
#include <stdexcept>
#include <utility>

#include "offsim/core/error.hpp"

namespace offsim::cli {
namespace {

thread_local Outcome* outcome_of_thread = nullptr;

Outcome& current_outcome() {
  if (outcome_of_thread == nullptr) throw std::logic_error("only a command's own thread may print");
  return *outcome_of_thread;
}

Outcome failed_outcome(ExitStatus status, std::string message) {
  std::ranges::replace(message, '\n', ' ');
  return {.status = status, .error = std::move(message)};
}

}  // namespace

void print(std::string_view text) { current_outcome().output += text; }

void answer(Result result, TextOptions options) {
  current_outcome().result = std::move(result);
  current_outcome().text_options = std::move(options);
}

void print_answer(bool as_json) {
  Outcome& outcome = current_outcome();
  outcome.wants_json = as_json;
  if (outcome.result && !as_json) outcome.output = text_of(*outcome.result, outcome.text_options);
}

void print_note(std::string_view text) { context().note(text); }

Context& context() { return current_outcome().context; }

Values& values() { return current_outcome().values; }

void keep(Workload workload, Program program, std::optional<Machine> machine) {
  values().workload = std::make_shared<const Workload>(std::move(workload));
  values().program = std::move(program);
  values().machine = std::move(machine);
}

std::string version() { return OFFSIM_VERSION; }

// NOLINTBEGIN(readability-redundant-declaration): a unity build may have read the definition already
Command calibrate_command();
Command check_command();
Command compare_command();
Command export_command();
Command import_command();
Command list_command();
Command lower_command();
Command plan_command();
Command record_command();
Command replay_command();
Command show_command();
Command simulate_command();
Command sweep_command();
Command verify_command();
// NOLINTEND(readability-redundant-declaration)

std::vector<Command> all_commands() {
  std::vector<Command> commands{calibrate_command(), check_command(),  compare_command(), export_command(),
                                import_command(),    list_command(),   lower_command(),   plan_command(),
                                record_command(),    replay_command(), show_command(),    simulate_command(),
                                sweep_command(),     verify_command()};
  for (Command& command : commands)
    command.options.push_back({"--json", "Print the result as JSON", Arity::Flag});
  return commands;
}

ExitStatus run_guarded(const Command& command, const Arguments& arguments, std::vector<NamedFile>* inputs,
                       const std::vector<NamedFile>& streams) {
  ExitStatus status = kAnswered;
  guard_files(
      command.options, arguments, [&] { status = command.run(arguments); }, inputs, streams);
  return status;
}

Outcome capture(const std::function<ExitStatus()>& work) {
  Outcome outcome;
  Outcome* const outer = std::exchange(outcome_of_thread, &outcome);
  try {
    outcome.status = work();
  } catch (const InputError& error) {
    outcome = failed_outcome(kBadInput, error.what());
  } catch (const Unavailable& error) {
    outcome = failed_outcome(kUnavailable, error.what());
  } catch (const std::bad_alloc&) {
    outcome =
        failed_outcome(kUnavailable, "this computer ran out of memory; try a smaller input or fewer --steps");
  } catch (const std::exception& error) {
    outcome = failed_outcome(kInternalError, std::string("internal error: ") + error.what());
  }
  outcome_of_thread = outer;
  return outcome;
}

}  // namespace offsim::cli
