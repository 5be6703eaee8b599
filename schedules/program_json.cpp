#include "offsim/schedules/program_json.hpp"

#include <array>
#include <nlohmann/json.hpp>

#include "offsim/core/error.hpp"
#include "offsim/schedules/traffic.hpp"

namespace offsim {
namespace {

template <class IdType>
Json indices_json(const std::vector<IdType>& ids) {
  Json list = Json::array();
  for (const IdType id : ids) list.push_back(id.index);
  return list;
}

// The range and the kind follow only where either is not the usual one.
Json read_json(const Read& read) {
  constexpr std::array kKinds{"local", "over_link", "update"};
  if (!read.slices.valid() && read.kind == ReadKind::Local)
    return Json::array({read.tensor.index, read.buffer.index});
  return Json::array({read.tensor.index, read.buffer.index, read.slices.index,
                      kKinds.at(static_cast<std::size_t>(read.kind))});
}

Json operations_json(const Body& body) {
  const Overloaded row{
      [](const op::Enter& it) {
        return Json::array({"enter", it.module.index});
      },
      [](const op::Exit& it) {
        return Json::array({"exit", it.module.index});
      },
      [](const op::Allocate& it) {
        return Json::array({"allocate", it.buffer.index, it.stream.index});
      },
      [](const op::Free& it) {
        return Json::array({"free", it.buffer.index});
      },
      [](const op::RecordStream& it) {
        return Json::array({"record_stream", it.buffer.index, it.stream.index});
      },
      [](const op::EmptyCache&) { return Json::array({"empty_cache"}); },
      [](const op::Copy& it) {
        return Json::array({"copy", it.from.index, it.to.index, it.stream.index, it.blocking});
      },
      [](const op::HostCopy& it) {
        return Json::array({it.stream.valid() ? "read" : "host_copy", it.from.index, it.to.index});
      },
      [&](const op::Launch& it) {
        Json launch = Json::array({it.stream == kComputeStream ? "launch" : "launch_on_cpu"});
        for (const Read& read : reads_of(body, it)) launch.push_back(read_json(read));
        return launch;
      },
      [](const op::RecordEvent& it) {
        return Json::array({"record_event", it.event.index, it.stream.index});
      },
      [](const op::StreamWait& it) {
        return Json::array({"stream_wait", it.stream.index, it.event.index});
      },
      [](const op::HostWaitEvent& it) {
        return Json::array({"host_wait_event", it.event.index});
      },
      [](const op::HostWaitStream& it) {
        return Json::array({"host_wait_stream", it.stream.index});
      },
      [](const op::HostWork&) { return Json(); },
      [](const op::Delay&) { return Json(); },
      [](const auto&) -> Json {
        throw InputError("the plan's policy needs a second host thread, which hooks cannot give it");
      }};
  Json rows = Json::array();
  for (const Op& each : body.ops) {
    if (Json json = std::visit(row, each); !json.is_null()) rows.push_back(std::move(json));
  }
  return rows;
}

void add_lowered_model(Json& json, const Workload& workload) {
  for (const char* key : {"components", "modules", "tensors"}) json[key] = Json::array();
  for (const Component& component : workload.components) {
    json["components"].push_back({{"name", component.name},
                                  {"modules", indices_json(component.modules)},
                                  {"tensors", indices_json(component.tensors)}});
  }
  for (const Module& module : workload.modules) json["modules"].push_back(module.name);
  for (const Tensor& tensor : workload.tensors) {
    json["tensors"].push_back({{"name", tensor.name},
                               {"bytes", tensor.bytes.count()},
                               {"dtype", tensor.dtype},
                               {"saved", tensor.kind != TensorKind::TransientBuffer}});
  }
}

void add_lowered_program(Json& json, const Workload& workload, const Program& program) {
  constexpr std::array kPlaces{"device", "pageable", "pinned", "pinned_packed", "disk"};
  json["streams"] = program.streams.size();
  json["stream_names"] = static_cast<const std::vector<std::string>&>(program.streams);
  json["events"] = program.event_count;
  json["loaded"] = indices_json(program.loaded);
  json["setup"] = operations_json(program.setup);
  for (const char* key : {"buffers", "bodies", "stages"}) json[key] = Json::array();
  for (const Buffer& buffer : program.buffers) {
    json["buffers"].push_back({{"place", kPlaces.at(static_cast<std::size_t>(buffer.place))},
                               {"bytes", buffer.bytes.count()},
                               {"tensors", indices_json(buffer.tensors)},
                               {"inside", buffer.inside.valid() ? Json(buffer.inside.index) : Json()},
                               {"offset", buffer.offset.count()}});
    Json& row = json["buffers"].back();
    if (buffer.anywhere) row["anywhere"] = true;
    if (buffer.slices.valid()) row["slices"] = buffer.slices.index;
    if (buffer.contents != Contents::Listed)
      row["contents"] = buffer.contents == Contents::State ? "state" : "handover";
  }
  for (const Slices& range : program.slices) json["slices"].push_back({range.first, range.count, range.of});
  if (program.cpu_stream.valid()) json["cpu_stream"] = program.cpu_stream.index;
  if (program.reader_stream.valid()) json["reader_stream"] = program.reader_stream.index;
  for (const Body& body : program.bodies) json["bodies"].push_back(operations_json(body));
  for (std::size_t index = 0; index < workload.stages.size(); ++index) {
    const Stage& stage = workload.stages[index];
    Json repeats = Json::array();
    std::size_t done = 0;
    for (const Repeat& repeat : program.stages[index]) {
      for (std::int64_t time = 0; time < repeat.times; ++time) {
        const std::string& entry = workload.passes[stage.passes[done++]].entry;
        if (time == 0 || repeats.back()["entry"] != entry)
          repeats.push_back({{"body", repeat.body.index}, {"entry", entry}, {"times", 0}});
        repeats.back()["times"] = repeats.back()["times"].get<std::int64_t>() + 1;
      }
    }
    json["stages"].push_back({{"component", stage.component.index}, {"passes", std::move(repeats)}});
  }
}

}  // namespace

Json program_json(const Workload& workload, const Program& program) {
  Json json = Json::object();
  add_lowered_model(json, workload);
  add_lowered_program(json, workload, program);
  return json;
}

}  // namespace offsim
