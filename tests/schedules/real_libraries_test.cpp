#include <algorithm>
#include <set>

#include "offload_case.hpp"
#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/hazards.hpp"
#include "offsim/schedules/schedule.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

struct Outcome {
  CaseTotals setup;
  std::vector<ObservedPass> passes;
  std::vector<std::string> hazards;  // as the observer's tokens, up to the first absent weight
};

Outcome run_schedule(const Workload& workload, const std::string& schedule) {
  const Program program = lower(workload, schedule);
  Outcome outcome{totals_of(count_operations(program).setup), observe(workload, program), {}};
  for (const Hazard& hazard : find_hazards(workload, program)) {
    const auto tensor = std::find_if(workload.tensors.begin(), workload.tensors.end(),
                                     [&](const Tensor& each) { return each.name == hazard.tensor; });
    outcome.hazards.push_back("pass " + std::to_string(hazard.pass) + " !" +
                              std::string(name_of(hazard.kind)) + ":" +
                              std::to_string(tensor - workload.tensors.begin()));
    if (hazard.kind == HazardKind::Absent) break;
  }
  return outcome;
}

// The observer counts one round of its chain, three calls, as a pass. With a final offload, each is a whole
// run.
Outcome run_chain(const Workload& model, const std::string& schedule) {
  const std::vector<PassId>& passes = model.stages[0].passes;
  std::vector<std::vector<PassId>> runs{passes};
  if (schedule.ends_with("true")) runs = {{passes[0]}, {passes[1]}, {passes[2]}};

  Outcome rounds;
  for (const std::vector<PassId>& run : runs) {
    const Outcome calls = run_schedule(chained_twice(model, run), schedule);
    rounds.setup = calls.setup;
    rounds.hazards.insert(rounds.hazards.end(), calls.hazards.begin(), calls.hazards.end());
    for (std::size_t index = 0; index < calls.passes.size(); ++index) {
      if (index % 3 == 0) rounds.passes.emplace_back();
      ObservedPass& round = rounds.passes.back();
      const ObservedPass& call = calls.passes[index];
      round.events.insert(round.events.end(), call.events.begin(), call.events.end());
      for (const auto& [key, value] : call.totals) {
        std::int64_t& total = round.totals[key];
        total = key.starts_with("peak")  ? std::max(total, value)
                : key.starts_with("end") ? value
                                         : total + value;
      }
    }
  }
  return rounds;
}

std::string excerpt(const std::vector<std::string>& events, std::ptrdiff_t around) {
  return join({events.begin() + std::max<std::ptrdiff_t>(0, around - 8),
               events.begin() + std::min(std::ssize(events), around + 8)},
              " ");
}

// A real run goes on past an absent weight only because the accelerator is fake.
void compare(Outcome ours, const ObservedRun& real) {
  CHECK(ours.setup == real.setup);
  std::vector<std::string> hazards;
  std::set<std::string> flagged;
  bool absent = false;
  for (std::size_t pass = 0; pass < real.passes.size() && !absent; ++pass) {
    INFO("pass " << pass + 1);
    std::vector<std::string> expected;
    for (const std::string& event : real.passes[pass].events) {
      if (!event.starts_with('!')) {
        expected.push_back(event);
      } else if (flagged.insert(event).second) {
        hazards.push_back("pass " + std::to_string(pass + 1) + " " + event);
      }
      absent = event.starts_with("!absent");
      if (absent) break;
    }
    std::vector<std::string>& events = ours.passes.at(pass).events;
    if (absent && events.size() > expected.size()) events.resize(expected.size());
    const std::ptrdiff_t first_difference =
        std::mismatch(events.begin(), events.end(), expected.begin(), expected.end()).first - events.begin();
    REQUIRE(excerpt(events, first_difference) == excerpt(expected, first_difference));
    if (!absent) CHECK(ours.passes[pass].totals == real.passes[pass].totals);
  }
  CHECK(ours.hazards == hazards);
}

OffloadCase case_named(const std::string& name) {
  return read_offload_case(OFFSIM_TEST_DATA "/offload_cases/" + name + ".json.gz");
}

}  // namespace

TEST_CASE("Every observed run of diffusers and accelerate has the same events, totals and hazards here",
          "[corpus]") {
  static const std::vector<std::filesystem::path> files = offload_case_files();
  REQUIRE(files.size() >= 19);
  const std::filesystem::path& file = files[GENERATE(range<std::size_t>(0, files.size()))];
  const OffloadCase observed = read_offload_case(file);
  for (const ObservedRun& run : observed.runs) {
    for (const std::string& schedule : run.schedules) {
      INFO(file.parent_path().filename().string() << "/" << file.filename().string() << " " << schedule);
      if (run.rejected) {
        CHECK_THROWS_AS(lower(observed.workload, schedule), RejectedOptions);
      } else if (schedule.starts_with("accelerate-model")) {
        compare(run_chain(observed.workload, schedule), run);
      } else {
        compare(run_schedule(observed.workload, schedule), run);
      }
    }
  }
}

TEST_CASE("The wrong images of diffusers issue 11981 show as an unwaited last block in 0.34.0 only") {
  const Workload flux = case_named("0.34.0/b_flux").workload;
  const std::string schedule = "diffusers:offload_type=block_level,use_stream=true,version=";

  const std::vector<Hazard> hazards = find_hazards(flux, lower(flux, schedule + "0.34.0"));
  REQUIRE_FALSE(hazards.empty());
  for (const Hazard& hazard : hazards) {
    CHECK(hazard.kind == HazardKind::Unwaited);
    CHECK(hazard.pass == 2);
    CHECK(hazard.tensor.starts_with("single_transformer_blocks.3."));
    CHECK_THAT(hazard.message, Says(hazard.tensor) && Says("wait for the copy stream"));
  }
  CHECK(find_hazards(flux, lower(flux, schedule + "0.35.0")).empty());
}

}  // namespace offsim
