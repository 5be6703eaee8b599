#include "values.hpp"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "command.hpp"
#include "offsim/api/runs.hpp"
#include "offsim/notebooks_export/report/report.hpp"
#include "offsim/profiler/load_run.hpp"
#include "offsim/schedules/policies/scripted.hpp"
#include "offsim/schedules/program_json.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/denoisers.hpp"
#include "offsim/workloads/load.hpp"

namespace offsim::bindings {
namespace {

using MoveRow = std::tuple<std::int32_t, std::uint8_t, std::int32_t, std::int32_t, bool>;
using ScriptRow =
    std::tuple<std::vector<MoveRow>, std::vector<std::vector<MoveRow>>, std::vector<std::int32_t>, bool>;

std::vector<scripted::Move> to_moves(const std::vector<MoveRow>& rows) {
  std::vector<scripted::Move> moves;
  moves.reserve(rows.size());
  for (const auto& [call, kind, unit, stream, blocking] : rows)
    moves.push_back({call, static_cast<scripted::Move::Kind>(kind), unit, stream, blocking});
  return moves;
}

// `write` keeps the policy's own exception, and then returns None.
Schedule policy_schedule(const std::string& name, const nb::bytes& label, std::uint8_t granularity,
                         const nb::callable& write, bool wants_choices) {
  const std::shared_ptr<nb::callable> held(new nb::callable(write), [](nb::callable* callable) {
    const nb::gil_scoped_acquire acquired;  // any thread may be the last to let go
    delete callable;
  });
  const auto write_script = [held, name](const scripted::Turn& turn) {
    const nb::gil_scoped_acquire acquired;
    nb::list names;
    for (const std::string& unit : turn.unit_names) names.append(to_text(unit));
    ScriptRow row;
    if (!nb::try_cast((*held)(to_text(turn.component), names, turn.unit_bytes, turn.calls, turn.passes,
                              turn.unit_experts, turn.choices),
                      row))
      throw InputError("the policy " + name + " failed");
    const auto& [set_up, moves, passes, looked_ahead] = row;
    scripted::Script script{.set_up = to_moves(set_up), .passes = passes, .looked_ahead = looked_ahead};
    for (const auto& of_pass : moves) script.moves.push_back(to_moves(of_pass));
    return script;
  };
  return Schedule::of_policy(
      scripted::policy_of(name, static_cast<scripted::Granularity>(granularity), write_script, wants_choices),
      from_bytes(label));
}

nb::tuple timeline_tables(const Timeline& timeline) {
  const TraceLayout layout(timeline);
  std::vector<nb::object> tracks;
  for (const std::string& name : distinct_track_names(layout)) tracks.push_back(to_text(name));
  nb::list spans;
  for (const TraceRow* row : reported_spans(layout)) {
    const Span& span = *row;
    spans.append(nb::make_tuple(tracks[span.track.index], to_text(name_in_report(span.kind)),
                                to_text(span.name), to_text(row->layer), to_seconds(span.start),
                                to_seconds(span.end), span.bytes.count()));
  }
  nb::list memory;
  for (const Counter& counter : layout.counters) {
    const nb::object name = to_text(counter.name);
    for (const recorded::Level& sample : counter.samples)
      memory.append(nb::make_tuple(name, to_seconds(sample.time), sample.bytes.count()));
  }
  return nb::make_tuple(to_text(layout.source), spans, memory);
}

nb::object timeline_of_values(const cli::Values& values) {
  if (values.timeline) return timeline_tables(*values.timeline);
  if (!values.program || !values.machine) return nb::none();
  Timeline timeline;
  {
    const nb::gil_scoped_release released;
    run_engine(*values.workload, *values.program, *values.machine, &timeline);
  }
  return timeline_tables(timeline);
}

nb::object program_of_values(const cli::Values& values) {
  if (!values.program) return nb::none();
  return to_python(program_json(*values.workload, *values.program));
}

}  // namespace

nb::object to_text(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size follows
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"));
}

nb::object to_python(const Json& value) {
  if (value.is_object()) {
    nb::dict fields;
    for (const auto& field : value.items()) fields[to_text(field.key())] = to_python(field.value());
    return fields;
  }
  if (value.is_array()) {
    nb::list items;
    for (const Json& item : value) items.append(to_python(item));
    return items;
  }
  if (value.is_string()) return to_text(value.get_ref<const std::string&>());
  if (value.is_boolean()) return nb::bool_(value.get<bool>());
  if (value.is_number_unsigned()) return nb::int_(value.get<std::uint64_t>());
  if (value.is_number_integer()) return nb::int_(value.get<std::int64_t>());
  if (value.is_number() && std::isfinite(value.get<double>())) return nb::float_(value.get<double>());
  return nb::none();  // as in JSON, which has no infinity
}

nb::object to_python(const Result& result) {
  nb::object fields = to_python(result.fields);
  if (!result.long_table) return fields;
  nb::list rows;
  result.long_table->for_each_row([&](const Json& row, std::size_t repeats) {
    const nb::object first = to_python(row);
    for (std::size_t count = 0; count < repeats; ++count) rows.append(nb::steal(PyDict_Copy(first.ptr())));
  });
  fields[result.long_table->name.c_str()] = rows;
  return fields;
}

void bind_values(nb::module_& core) {
  using Shared = std::shared_ptr<const Workload>;
  nb::class_<Shared>(core, "Workload").def_prop_ro("steps", [](const Shared& workload) {
    return denoising_passes(*workload);
  });
  core.def("parse_workload", [](const nb::bytes& json, const nb::bytes& origin) {
    return std::make_shared<const Workload>(parse_workload(from_bytes(json), from_bytes(origin)));
  });

  nb::class_<Schedule>(core, "Schedule");  // NOLINT(bugprone-unused-raii): making it registers it
  core.def("plan_schedule", [](const nb::bytes& json, const nb::bytes& label) {
    return Schedule::of_plan(from_bytes(json), from_bytes(label));
  });
  core.def("policy_schedule", policy_schedule);

  nb::class_<cli::Values>(core, "Values")
      .def("workload", [](const cli::Values& values) { return values.workload; })
      .def("plan_file", [](const cli::Values& values) { return to_bytes(values.plan_file); })
      .def("program", program_of_values)
      .def("timeline", timeline_of_values);
}

}  // namespace offsim::bindings
