#include "offsim/profiler/load_run.hpp"

#include <fmt/format.h>

#include "offsim/core/encoding.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/file_streams.hpp"
#include "offsim/core/text.hpp"
#include "offsim/profiler/import/importers.hpp"
#include "offsim/profiler/json_stream.hpp"
#include "offsim/profiler/nsys.hpp"
#include "offsim/profiler/run_file.hpp"

namespace offsim::recorded {
namespace {

enum class Content : std::uint8_t {
  Empty,
  Foreign,
  OtherJson,
  OtherOffsimFile,
  RunFile,
  Kineto,
  Sqlite,
  NsysReport
};

// Reads JSON only as far as the first key that tells what it is.
struct JsonSniffer : JsonListener {
  void key(int depth, std::string_view name) override {
    is_format = depth == 1 && name == "format";
    if (depth == 1 && (name == "traceEvents" || name == "schemaVersion" || name == "deviceProperties"))
      decide(Content::Kineto);
    if (depth == 2 && is_list) decide(Content::Kineto);
  }
  void value(int depth, JsonKind kind, std::string_view text) override {
    if (depth == 0) is_list = kind == JsonKind::List;
    if (is_format && text.starts_with("offsim-"))
      decide(text == "offsim-run" ? Content::RunFile : Content::OtherOffsimFile);
  }
  void close(int) override {}
  void decide(Content found) {
    content = found;
    has_enough = true;
  }

  Content content = Content::OtherJson;
  bool is_format = false, is_list = false;
};

Content content_of(const std::filesystem::path& path) {
  InputStream input(path);
  std::string_view head = input.next();
  if (head.starts_with("SQLite format 3")) return Content::Sqlite;
  const std::string ending = lowercase(path.extension().string());
  if (head.starts_with("NVIDIA Tegra Profiler Report")) return Content::NsysReport;
  const std::string text = decode_text(head);
  head = trim(text);
  if (head.empty() && input.next().empty()) return Content::Empty;
  if (!head.empty() && head[0] != '{' && head[0] != '[')
    return ending == ".nsys-rep" || ending == ".qdrep" ? Content::NsysReport : Content::Foreign;
  InputStream again(path);
  JsonSniffer sniffer;
  read_json(again, sniffer);
  return sniffer.content;
}

Timeline import_packed_nsight(const std::filesystem::path& path) {
  const TemporaryFolder folder;
  copy_stream(path, folder / "trace.sqlite");
  return import_nsight(folder / "trace.sqlite", path.string());
}

Timeline import_nsys_report(const std::filesystem::path& path) {
  const TemporaryFolder folder;
  convert_nsys_report(path, folder / "trace.sqlite");
  return import_nsight(folder / "trace.sqlite", path.string());
}

}  // namespace

bool is_run_or_trace(const std::filesystem::path& path) {
  if (std::error_code absent; !std::filesystem::is_regular_file(path, absent)) return false;
  try {
    return content_of(path) >= Content::RunFile;
  } catch (const InputError&) {
    return false;  // whichever reader comes next reports it
  }
}

Timeline load_run(const std::filesystem::path& path) {
  if (std::error_code absent;
      std::filesystem::is_other(path, absent) && !std::filesystem::is_character_file(path, absent)) {
    const TemporaryFolder folder;  // a pipe can be read only once
    copy_stream(path, folder / "piped");
    return load_run(folder / "piped");
  }
  switch (content_of(path)) {
    case Content::Empty:
      throw InputError(
          fmt::format("{}: empty: the file holds nothing; record or copy it again", path.string()));
    case Content::Foreign:
      throw InputError(
          fmt::format("{}: foreign: not a trace or a run file; expected PyTorch profiler JSON, Nsight SQLite "
                      "or .nsys-rep",
                      path.string()));
    case Content::OtherOffsimFile:
    case Content::RunFile:
      return read_run(path);
    case Content::Sqlite:
      return InputStream(path).is_packed() ? import_packed_nsight(path) : import_nsight(path, path.string());
    case Content::NsysReport:
      return import_nsys_report(path);
    default:
      InputStream input(path);
      return import_kineto(input);
  }
}

}  // namespace offsim::recorded
