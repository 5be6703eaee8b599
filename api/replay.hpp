#pragma once

#include <optional>
#include <string>

#include "offsim/api/load.hpp"
#include "offsim/replay/replay.hpp"
#include "offsim/schedules/schedule.hpp"

namespace offsim {
inline namespace api {

struct ReplayRequest {
  std::string backend = "host";
  // Left open, it is the preset or run's machine on the host, and this computer, calibrated, on cuda.
  MachineRequest machine;
  std::optional<double> scale;  // on the host, by default one that fits
  int repeats = 5;
  bool timeline = false;
};

struct Replayed {
  std::string backend, device;
  double scale = 1;
  Machine target;
  BackendModel model;  // the machine that the back end really is
  Program program;
  Replay replay;
};

Replayed replay(const Workload& workload, const Schedule& schedule, const ReplayRequest& request,
                Context& context);

}  // namespace api
}  // namespace offsim
