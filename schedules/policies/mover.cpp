#include "offsim/schedules/policies/mover.hpp"

#include <algorithm>
#include <map>
#include <utility>

namespace offsim {

bool is_denoiser(const Target& target) {
  const auto denoisers = denoisers_among(target.builder.workload(), components_of(target.peers));
  return std::ranges::count(denoisers, target.component) > 0;
}

std::vector<ComponentId> components_of(const std::vector<Assignment>& assignments) {
  std::vector<ComponentId> components;
  for (const Assignment& assignment : assignments) components.push_back(assignment.component);
  return components;
}

std::vector<Assignment> assigned_to_all(const Workload& workload, const Options& options) {
  std::vector<Assignment> assignments;
  for (const ComponentId id : workload.components.ids()) assignments.push_back({id, nullptr, options});
  return assignments;
}

Mover::Mover(const Target& target, Division division)
    : builder_(target.builder),
      workload_(builder_.workload()),
      weights_(target.weights),
      division_(std::move(division)),
      units_(count() + 1),
      unit_at_(workload_.modules.size()),
      reached_(builder_.new_event()) {
  for (std::size_t index = 0; index <= count(); ++index) {
    const Unit& unit = index == rest() ? division_.rest : division_.units[index];
    for (const ModuleId module : unit.modules) unit_at_[module] = index;
    pieces(index).reserve(unit.tensors.size());
    for (const TensorId tensor : unit.tensors)
      pieces(index).push_back({{tensor}, std::move(weights_.variable(tensor)->data)});
  }
  if (division_.stray.valid()) {
    builder_.note("weights that are shared, or read outside their module, are taken to stay on the device: " +
                  workload_.tensors[division_.stray].name + " is one");
  }
}

Mover::Mover(const Target& target)
    : Mover(target, divide(target.builder.workload(), target.component, std::vector<ModuleId>())) {}

void Mover::unload() {
  synchronize();
  for (std::size_t unit = 0; unit <= count(); ++unit) {
    if (pieces(unit).empty() || pieces(unit).front().host) drop(unit);
  }
  builder_.emit(op::EmptyCache{});
}

void Mover::describe(State& state) const {
  for (const Held& unit : units_) state.push_back((unit.present ? 1 : 0) + (unit.unawaited ? 2 : 0));
}

std::optional<std::size_t> Mover::unit_at(ModuleId module) const { return unit_at_[module]; }

StreamId Mover::stream(const std::string& name) { return *streams_.insert(builder_.stream(name)).first; }

void Mover::store(std::size_t unit, Place place, Packing packing) {
  if (packing == Packing::EachTensor) {
    for (Piece& piece : pieces(unit)) store(piece, place);
    return;
  }
  std::map<std::string, std::vector<Piece>> by_type;
  for (Piece& piece : std::exchange(pieces(unit), {}))
    by_type[workload_.tensors[piece.tensors.front()].dtype].push_back(std::move(piece));
  for (auto& entry : by_type) {
    Piece& flat = pieces(unit).emplace_back();
    for (const Piece& piece : entry.second) flat.tensors.push_back(piece.tensors.front());
    flat.host = builder_.allocate(flat.tensors, place);
    for (Piece& piece : entry.second) {
      builder_.emit(op::HostCopy{piece.host->buffer, flat.host->buffer});
      piece.host = nullptr;
    }
  }
}

void Mover::store(Piece& piece, Place place) {
  if (piece.host->place != place) piece.host = builder_.host_copy(piece.host, piece.tensors, place);
}

void Mover::upload(std::size_t unit, StreamId stream, bool blocking) {
  if (!present(unit)) upload_again(unit, stream, blocking);
}

void Mover::upload_again(std::size_t unit, StreamId stream, bool blocking) {
  units_[unit].present = true;
  for (Piece& piece : pieces(unit)) {
    const Storage read = piece.host->place == Place::Disk
                             ? builder_.host_copy(piece.host, piece.tensors, Place::Pinned)
                             : nullptr;
    point_at(piece, builder_.upload(read ? read : piece.host, stream, blocking));
  }
}

void Mover::prefetch(std::size_t unit, StreamId stream) {
  if (present(unit)) return;
  upload(unit, stream);
  record_arrival(unit, stream);
}

void Mover::keep(std::size_t unit) {
  workload_.components.size() == 1 ? keep_for_good(unit) : upload(unit, kComputeStream, true);
}

void Mover::keep_for_good(std::size_t unit) {
  upload(unit, kComputeStream, true);
  for (Piece& piece : pieces(unit)) {
    if (piece.host && piece.host->place == Place::Pageable) piece.host = nullptr;
  }
}

void Mover::record_arrival(std::size_t unit, StreamId stream) {
  Held& held = units_[unit];
  if (!held.arrived.valid()) held.arrived = builder_.new_event();
  builder_.emit(op::RecordEvent{held.arrived, stream});
  held.unawaited = true;
}

void Mover::await(std::size_t unit) {
  if (std::exchange(units_[unit].unawaited, false))
    builder_.emit(op::StreamWait{kComputeStream, units_[unit].arrived});
}

void Mover::drop(std::size_t unit) {
  if (!std::exchange(units_[unit].present, false)) return;
  units_[unit].unawaited = false;
  for (Piece& piece : pieces(unit)) point_at(piece, nullptr);
}

void Mover::point_at(Piece& piece, Storage device) {
  builder_.work({.tensors = static_cast<std::int32_t>(piece.tensors.size())});
  for (const TensorId tensor : piece.tensors) weights_.variable(tensor)->data = device;
  piece.device = std::move(device);
}

void Mover::record_stream(std::size_t unit, StreamId stream) {
  for (const Piece& piece : pieces(unit)) builder_.emit(op::RecordStream{piece.device->buffer, stream});
}

void Mover::wait_stream(StreamId waiter, StreamId other) {
  builder_.emit(op::RecordEvent{reached_, other});
  builder_.emit(op::StreamWait{waiter, reached_});
}

void Mover::synchronize() {
  for (const StreamId each : streams_) builder_.emit(op::HostWaitStream{each});
  builder_.emit(op::HostWaitStream{kComputeStream});
}

Hooks turn_hooks(const Workload& workload, const std::function<void()>& set_up, std::function<void()> load,
                 std::function<void()> unload) {
  if (workload.components.size() == 1) {
    return {.set_up = [set_up, load = std::move(load)] {
      set_up();
      load();
    }};
  }
  // Consecutive stages of one component make one turn, and the run's last turn needs no end.
  const auto running = std::make_shared<const Stage*>();
  const std::vector<Stage>& stages = workload.stages;
  return {.set_up = set_up,
          .begin_stage =
              [&stages, running, load = std::move(load)](const Stage& stage) {
                *running = &stage;
                if (&stage == &stages.front() || (&stage - 1)->component != stage.component) load();
              },
          .end_stage =
              [&stages, running, unload = std::move(unload)] {
                if (*running != &stages.back() && (*running + 1)->component != (*running)->component)
                  unload();
              }};
}

}  // namespace offsim
