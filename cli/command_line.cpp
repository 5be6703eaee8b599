#include "command_line.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <map>
#include <sstream>

#include "call.hpp"
#include "offsim/api/options/guarded_files.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/temporary.hpp"
#include "offsim/core/text.hpp"
#include "progress_line.hpp"

namespace offsim::cli {
namespace {

void declare_option(CLI::App& parser, const Option& option, std::vector<std::string>& values) {
  if (option.arity == Arity::Flag) {
    parser.add_flag_callback(
        option.name, [&values] { values = {"true"}; }, option.help);
    return;
  }
  CLI::Option* added =
      option.arity == Arity::Many
          ? parser.add_option(option.name, values, option.help)
          : parser.add_option_function<std::string>(
                option.name, [&values](const std::string& value) { values = {value}; }, option.help);
  added->type_name(option.value_name)->required(option.arity == Arity::Required);
  if (option.arity == Arity::Switch) added->expected(0, 1)->default_str("on");
  // Otherwise a repeatable option would swallow the positional after it.
  if (option.name.starts_with('-')) added->allow_extra_args(false);
}

// CLI11's own messages do not list the valid names.
void refuse_unknown_names(const std::vector<Command>& commands, const std::vector<std::string>& words) {
  if (words.empty() || words[0].starts_with('-')) return;
  std::vector<std::string> valid;
  const auto command = std::ranges::find(commands, words[0], &Command::name);
  if (command == commands.end()) {
    for (const Command& known : commands) valid.push_back(known.name);
    throw unknown_name("command", words[0], valid);
  }
  for (const Option& option : command->options) {
    if (const auto start = option.name.find("--"); start != std::string::npos)
      valid.push_back(option.name.substr(start));
  }
  valid.emplace_back("--help");
  for (const std::string& word : words) {
    if (word == "--") return;
    const std::string name = word.substr(0, word.find('='));
    if (name.starts_with("--") && std::ranges::count(valid, name) == 0) {
      // By its spelling the nearest is --ram, which would give a wrong answer without a complaint.
      if (name == "--vram" && std::ranges::count(valid, "--memory") > 0)
        throw InputError("unknown option of " + command->name + " \"--vram\"; --memory gives the VRAM");
      throw unknown_name("option of " + command->name, name, valid);
    }
  }
}

std::vector<NamedFile> redirected_streams() {
  std::vector<NamedFile> streams{{"/dev/stdout", "standard output"}, {"/dev/stderr", "standard error"}};
  std::erase_if(streams, [](const NamedFile& stream) {
    std::error_code closed;
    return !std::filesystem::is_regular_file(stream.path, closed);
  });
  return streams;
}

void load_python_policies(const Command& command, Arguments& arguments, const PolicyLoader& load_policy) {
  for (const Option& option : command.options) {
    for (const std::string& word : arguments.all(option.name)) {
      if (option.files == FileUse::Schedule && file_of_python_policy(word))
        arguments.schedules.emplace(word, load_policy(word));
    }
  }
}

ExitStatus parse_and_run(const std::vector<std::string>& words, const PolicyLoader& load_policy) {
  const std::vector<Command> commands = all_commands();
  refuse_unknown_names(commands, words);
  CLI::App app("Records, simulates and replays GPU weight-offload schedules.", "offsim");
  app.set_version_flag("--version", "offsim " + version());
  app.require_subcommand(0, 1);
  std::map<std::string, Arguments> arguments;
  for (const Command& command : commands) {
    CLI::App* parser = app.add_subcommand(command.name, command.help);
    for (const Option& option : command.options)
      declare_option(*parser, option, arguments[command.name].values(option.name));
  }
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));  // CLI11 takes them from the back
  } catch (const CLI::Success& request) {
    std::ostringstream text;
    app.exit(request, text);
    print(text.str());
    return kAnswered;
  } catch (const CLI::ParseError& mistake) {
    throw InputError(std::string(mistake.what()) + "; see --help");
  }
  for (const Command& command : commands) {
    if (!app.got_subcommand(command.name)) continue;
    load_python_policies(command, arguments[command.name], load_policy);
    const CleanUpOnSignal cleanup;
    const ProgressLine progress(context());
    const Arguments& given = arguments[command.name];
    const ExitStatus status = run_guarded(command, given, nullptr, redirected_streams());
    print_answer(given.wants_json());
    return status;
  }
  std::fputs(app.help().c_str(), stderr);
  return kBadInput;
}

ExitStatus write_output(const Outcome& outcome) {
  const auto require = [](bool succeeded) {
    if (!succeeded) throw InputError("standard output: cannot write the result");
  };
  const auto write = [&](std::string_view piece) {
    const std::string text = printable_lines(piece);
    require(std::fwrite(text.data(), 1, text.size(), stdout) == text.size());
  };
  if (outcome.result && outcome.wants_json) {
    // A program's operations are too many for a line each.
    write_json_text(*outcome.result, outcome.result->fields.at("command") == "lower" ? -1 : 2, write);
  } else {
    write(outcome.output);
  }
  require(std::fflush(stdout) == 0);
  return outcome.status;
}

}  // namespace

int run_command_line(const std::vector<std::string>& words, const PolicyLoader& load_policy) {
  Outcome outcome = capture([&] { return parse_and_run(words, load_policy); });
  for (const std::string& note : outcome.context.notes)
    std::fprintf(stderr, "note: %s\n", printable(note).c_str());
  if (outcome.error.empty()) outcome = capture([&] { return write_output(outcome); });
  if (!outcome.error.empty()) std::fprintf(stderr, "offsim: %s\n", printable(outcome.error).c_str());
  return outcome.status;
}

}  // namespace offsim::cli
