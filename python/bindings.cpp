#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>
#include <vector>

#include "call.hpp"
#include "command_line.hpp"
#include "file_options.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/files.hpp"
#include "offsim/core/plugins.hpp"
#include "offsim/core/watch.hpp"
#include "offsim/schedules/schedule.hpp"

// Text from the user crosses as bytes, since file and layer names need not be UTF-8. offsim/_core.pyi has the
// types.
namespace {

namespace nb = nanobind;
namespace cli = offsim::cli;

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

std::string from_bytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

std::vector<std::string> to_words(const std::vector<nb::bytes>& list) {
  std::vector<std::string> words(list.size());
  std::ranges::transform(list, words.begin(), from_bytes);
  return words;
}

nb::tuple run_captured(const cli::Command& command, const nb::dict& values, offsim::Watch& watch) {
  cli::Arguments arguments;
  for (const auto [option, words] : values) {
    arguments.values(nb::cast<std::string>(option)) = to_words(nb::cast<std::vector<nb::bytes>>(words));
  }
  cli::Outcome outcome;
  std::vector<offsim::NamedFile> inputs;
  {
    const nb::gil_scoped_release released;
    const offsim::Watching watching(&watch);
    outcome = cli::capture([&] {
      inputs = cli::files_read(command, arguments);
      return cli::run_guarded(command, arguments);
    });
  }
  nb::list notes;
  for (const std::string& note : outcome.notes) notes.append(to_bytes(note));
  nb::list paths;
  for (const offsim::NamedFile& input : inputs) paths.append(to_bytes(input.path));
  return nb::make_tuple(static_cast<int>(outcome.status), to_bytes(outcome.output), notes,
                        to_bytes(outcome.error), paths);
}

// Gives why not, or nothing.
nb::bytes write_guarded(const nb::bytes& path, const nb::bytes& content,
                        const std::vector<nb::bytes>& inputs) {
  std::vector<offsim::NamedFile> read;
  for (const nb::bytes& input : inputs) read.push_back({from_bytes(input)});
  const std::string name = from_bytes(path);
  const std::string_view data(content.c_str(), content.size());
  try {
    const nb::gil_scoped_release released;  // another thread may be the pipe's reader
    offsim::check_outputs({{name, "saving"}}, read);
    offsim::write_file(name, data);
  } catch (const offsim::InputError& error) {
    return to_bytes(error.what());
  }
  return to_bytes("");
}

nb::object progress_of(const offsim::Watch& watch) {
  const auto progress = watch.progress();
  if (!progress) return nb::none();
  return nb::make_tuple(to_bytes(progress->task), progress->done, progress->total);
}

nb::list schedules_in(const nb::bytes& pattern) {
  nb::list schedules;
  try {
    for (const std::string& schedule : offsim::expand_ranges(from_bytes(pattern)))
      schedules.append(to_bytes(schedule));
  } catch (const offsim::InputError& error) {
    throw nb::value_error(error.what());
  }
  return schedules;
}

}  // namespace

NB_MODULE(_core, core) {         // NOLINT(performance-unnecessary-value-param): nanobind's signature
  nb::set_leak_warnings(false);  // a traceback may hold a Watch until the interpreter ends

  nb::class_<offsim::Watch>(core, "Watch")
      .def(nb::init<>())
      .def("stop", &offsim::Watch::stop)
      .def("progress", progress_of);

  nb::enum_<cli::Arity>(core, "Arity")
      .value("FLAG", cli::Arity::Flag)
      .value("SWITCH", cli::Arity::Switch)
      .value("OPTIONAL", cli::Arity::Optional)
      .value("REQUIRED", cli::Arity::Required)
      .value("MANY", cli::Arity::Many);

  nb::enum_<cli::FileUse>(core, "FileUse")
      .value("NONE", cli::FileUse::None)
      .value("INPUT", cli::FileUse::Input)
      .value("WORKLOAD", cli::FileUse::Workload)
      .value("SCHEDULE", cli::FileUse::Schedule)
      .value("RESULTS", cli::FileUse::Results)
      .value("FOLDER", cli::FileUse::Folder)
      .value("PROGRAM_WORD", cli::FileUse::ProgramWord)
      .value("OUTPUT", cli::FileUse::Output)
      .value("EXPORT", cli::FileUse::Export);

  nb::class_<cli::Option>(core, "Option")
      .def_ro("name", &cli::Option::name)
      .def_ro("help", &cli::Option::help)
      .def_ro("arity", &cli::Option::arity)
      .def_ro("value_name", &cli::Option::value_name)
      .def_ro("files", &cli::Option::files);

  nb::class_<cli::Command>(core, "Command")
      .def_ro("name", &cli::Command::name)
      .def_ro("options", &cli::Command::options)
      .def("run", run_captured);

  core.def("commands", cli::all_commands);
  core.def("set_plugin_folder",
           [](const nb::bytes& folder) { offsim::set_plugin_folder(from_bytes(folder)); });
  core.def("write_file", write_guarded);
  core.def("expand_ranges", schedules_in);
  core.def("main",
           [](const std::vector<nb::bytes>& words) { return cli::run_command_line(to_words(words)); });
}
