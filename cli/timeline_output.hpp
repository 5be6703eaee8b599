#pragma once

#include <optional>
#include <string>

#include "command.hpp"
#include "offsim/core/timeline.hpp"

// How `export`, --trace and -o write a timeline.
namespace offsim::cli {

// For help texts: ".json (Perfetto), ...".
std::string export_endings();

// Refuses a name that no exporter can write. Call it before long work, so that none is lost.
// Reports are report_output.hpp's.
void check_export_path(const std::string& path);
void export_timeline(const std::string& path, const Timeline& timeline);

Option run_file_option();

// The files that --trace and run_file_option() ask for, which constructing checks.
class TimelineOutput {
 public:
  explicit TimelineOutput(const Arguments& arguments);

  [[nodiscard]] bool is_wanted() const { return trace_ || run_file_; }
  void write(const Timeline& timeline) const;

 private:
  std::optional<std::string> trace_, run_file_;
};

}  // namespace offsim::cli
