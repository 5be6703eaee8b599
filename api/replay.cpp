#include "offsim/api/replay.hpp"

#include <fmt/format.h>

#include "offsim/api/simulate.hpp"
#include "offsim/replay/backends.hpp"
#include "offsim/replay/calibration/calibrate.hpp"
#include "offsim/replay/scale.hpp"
#include "offsim/sim/engine/engine.hpp"

namespace offsim {
inline namespace api {

Replayed replay(const Workload& workload, const Schedule& schedule, const ReplayRequest& request,
                Context& context) {
  const Watching watching(context.watch);
  // Refuses a mistake before a minute of calibration.
  if (!is_plan_to_make(schedule)) check_timeline_size(lower(workload, schedule));
  const std::unique_ptr<Backend> backend = open_backend(request.backend);
  MachineRequest machine = request.machine;
  if (backend->name() == "cuda" && !machine.gpu && !machine.base) {
    const Calibration calibration = calibrate(*backend);
    context.note_all(calibration.notes);
    machine.base = calibration.machine;
  }
  Replayed result{.backend = std::string(backend->name()),
                  .device = backend->device(),
                  .scale = request.scale.value_or(1),
                  .target = load(machine, workload, context)};
  result.program = lower(workload, for_machine(workload, schedule, result.target, context));
  if (!request.scale && result.backend == "host") {
    result.scale = host_scale(workload, result.target);
    context.note(fmt::format("no --scale given; using {}, which fits this computer", result.scale));
  }

  Replayer replayer(*backend, workload, result.program, result.target, result.scale);
  result.replay = replayer.replay(result.program, {.repeats = request.repeats, .trace = request.timeline});
  result.model = replayer.model();
  context.note_all(result.replay.prediction.notes);
  if (result.replay.details_disturbed && !result.replay.inconclusive)
    context.note(
        "the run that timed each block was disturbed, so only the passes and the total can be believed");
  return result;
}

}  // namespace api
}  // namespace offsim
