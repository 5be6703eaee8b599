#include "command.hpp"

namespace offsim::cli {
namespace {

constexpr std::int64_t kMostRepeats = 1000;

ExitStatus run_replay(const Arguments& arguments) {
  const Outputs outputs = read_outputs(arguments, true, context());
  ReplayRequest request{.machine = read_machine_request(arguments),
                        .timeline = outputs.wants_timeline() || outputs.wants_report()};
  request.backend = arguments.get("--backend").value_or(request.backend);
  request.repeats =
      static_cast<int>(read_count(arguments, "--repeats", 1, kMostRepeats).value_or(request.repeats));
  request.scale = read_option(arguments, "--scale", parse_number);
  Workload workload = read_workload(arguments);
  Replayed replayed = replay(
      workload, arguments.schedule(arguments.get(kScheduleOption).value_or("prefetch")), request, context());

  outputs.write_timeline(replayed.replay.timeline, &workload, &replayed.target);
  Result result = result_of(workload, replayed, detail_of(arguments));
  outputs.write_reports(result, replayed.replay.timeline);
  if (arguments.wants_json()) {  // the text says these itself
    context().note_all(replayed.model.notes);
    if (replayed.replay.inconclusive) print_note(result.fields["interference_note"].get<std::string>());
  }
  answer(std::move(result));
  keep(std::move(workload), std::move(replayed.program));
  if (request.timeline) values().timeline = std::move(replayed.replay.timeline);
  return replayed.replay.outputs_match ? kAnswered : kCheckFailed;
}

}  // namespace

Command replay_command() {
  return {"replay", "Run one schedule with real copies and kernels, beside its prediction",
          with_workload_and_machine_options(
              {schedule_option(Arity::Optional),
               {"--backend", "host (default) or cuda", Arity::Optional, "NAME"},
               {"--scale", "Shrink every tensor to this fraction (default on the host: one that fits)",
                Arity::Optional, "F"},
               {"--repeats", "Timed runs, of which the median counts (default: 5)", Arity::Optional, "N"},
               trace_option(),
               report_option(),
               run_file_option()}),
          run_replay};
}

}  // namespace offsim::cli
