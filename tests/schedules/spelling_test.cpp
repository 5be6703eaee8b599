#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/schedules/counts.hpp"
#include "offsim/schedules/policy.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/workloads/machine.hpp"
#include "programs.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

using Texts = std::vector<std::string>;

std::string canonical(const std::string& schedule) {
  const Workload workload = two_component_pipeline();
  std::string spelling = lower(workload, schedule).schedule;
  CHECK(lower(workload, spelling).schedule == spelling);
  return spelling;
}

// The message of a mistake that a sweep must not skip.
std::string complaint(const std::string& schedule) {
  try {
    lower(two_component_pipeline(), schedule);
  } catch (const RejectedOptions&) {
    return "rejected";
  } catch (const InputError& error) {
    return error.what();
  }
  return "accepted";
}

}  // namespace

static std::vector<std::string> expanded(const Schedule& pattern) {
  std::vector<std::string> texts;
  for (const Schedule& schedule : expand_ranges(pattern)) texts.push_back(schedule.text());
  return texts;
}

TEST_CASE("A schedule's canonical spelling is short, ordered and parses back") {
  CHECK(canonical("diffusers") == "diffusers:offload_type=block_level,num_blocks_per_group=1");
  CHECK(canonical(" Diffusers : Use_Stream = True, offload_type=LEAF_LEVEL, disk=0, version=0.43.0") ==
        "diffusers:offload_type=leaf_level,use_stream=true");
  CHECK(canonical("prefetch:wrap=1,depth=1,group=2") == "prefetch:group=2,wrap=true");
  CHECK(canonical("accelerate-model:final_offload=true") == "accelerate-model");
  CHECK(canonical("accelerate-model:final_offload=false") == "accelerate-model:final_offload=false");
  CHECK(canonical("accelerate-sequential:offload_buffers=false") == "accelerate-sequential");
  CHECK(canonical("encoder=resident;prefetch") == "prefetch;encoder=resident");
  CHECK(canonical("resident;denoiser=prefetch") == "denoiser=prefetch");
  CHECK(canonical("encoder=prefetch;denoiser=prefetch") == "prefetch");
}

TEST_CASE("Options that diffusers overrides or ignores are replaced, with a note") {
  const Workload workload = two_component_pipeline();
  const Program forced = lower(workload, "diffusers:num_blocks_per_group=4,use_stream=true");
  CHECK(forced.schedule == "diffusers:offload_type=block_level,num_blocks_per_group=1,use_stream=true");
  REQUIRE(forced.notes.size() == 1);
  CHECK_THAT(forced.notes[0], Says("num_blocks_per_group to 1"));

  const Program leaf = lower(workload, "diffusers:offload_type=leaf_level,num_blocks_per_group=4");
  CHECK(leaf.schedule == "diffusers:offload_type=leaf_level");
  CHECK(leaf.notes == Texts{"diffusers ignores num_blocks_per_group at leaf_level"});
  CHECK(lower(workload, "diffusers:use_stream=true").notes.empty());
}

TEST_CASE("Components that a schedule does not name are resident") {
  const ProgramCounts counts = count_operations(lower(two_component_pipeline(), "denoiser=diffusers"));
  CHECK(counts.setup.h2d_bytes == Bytes(400));
  CHECK(counts.passes[0].h2d_bytes == Bytes(0));
  CHECK(counts.passes[1].h2d_bytes == Bytes(400));
}

TEST_CASE("A mistake in a schedule is named, with the valid choices") {
  CHECK_THAT(complaint(""), Says("empty"));
  CHECK_THAT(complaint("prefech"), Says("prefech") && Says("accelerate-model"));
  CHECK_THAT(complaint("prefetch,depth=2"), Says("colon"));
  CHECK_THAT(complaint("prefetch:dept=2"), Says("dept") && Says("wrap"));
  CHECK_THAT(complaint("prefetch:depth"), Says("depth has no value"));
  CHECK_THAT(complaint("prefetch:depth=1,DEPTH=2"), Says("twice"));
  CHECK_THAT(complaint("prefetch:group=0"), Says("group"));
  CHECK_THAT(complaint("prefetch:streams=9"), Says("streams"));
  CHECK_THAT(complaint("prefetch:wrap=maybe"), Says("maybe"));
  CHECK_THAT(complaint("prefetch:group=1..4"), Says("sweep"));
  CHECK_THAT(complaint("resident:group=2"), Says("no options"));
  CHECK_THAT(complaint("diffusers:version=0.33.0"), Says("0.33.0") && Says("0.43.0"));
  CHECK_THAT(complaint("diffusers:block_modules=decoder"), Says("decoder") && Says("embed"));
  CHECK_THAT(complaint("vae=resident"), Says("vae") && Says("denoiser"));
  CHECK_THAT(complaint("resident;prefetch"), Says("two policies"));
}

TEST_CASE("What the runtime refuses is rejected, so that a sweep can skip it") {
  CHECK(complaint("diffusers:record_stream=true") == "rejected");
  CHECK(complaint("diffusers:block_modules=embed,version=0.35.2") == "rejected");
}

TEST_CASE("Ranges expand to every combination, the last fastest") {
  CHECK(expanded("resident") == Texts{"resident"});
  CHECK(expanded("prefetch:group=1..2|8,wrap=true|false;vae=resident") ==
        Texts{"prefetch:group=1,wrap=true;vae=resident", "prefetch:group=1,wrap=false;vae=resident",
              "prefetch:group=2,wrap=true;vae=resident", "prefetch:group=2,wrap=false;vae=resident",
              "prefetch:group=8,wrap=true;vae=resident", "prefetch:group=8,wrap=false;vae=resident"});
  CHECK(expanded("diffusers:version=0.34.0|0.43.0") ==
        Texts{"diffusers:version=0.34.0", "diffusers:version=0.43.0"});
}

TEST_CASE("An empty, malformed or huge range is bad input") {
  CHECK_THROWS_WITH(expand_ranges("prefetch:group=4..1"), Says("empty"));
  CHECK_THROWS_AS(expand_ranges("prefetch:group=1.."), InputError);
  CHECK_THROWS_AS(expand_ranges("prefetch:wrap=true|"), InputError);
  CHECK_THROWS_WITH(expand_ranges("prefetch:group=1..1000,depth=0..1000"), Says("1,000,000"));
  CHECK_THROWS_WITH(expand_ranges("prefetch:group=1..9000000000000,depth=1..9000000000000"),
                    Says("1,000,000"));
}

TEST_CASE("A bare option means true, where it takes that") {
  CHECK(canonical("prefetch:wrap,depth=2, flat") == "prefetch:depth=2,wrap=true,flat=true");
  CHECK(canonical("expert-cache:slots=4,prefetch") == "expert-cache:slots=4,prefetch=1");
  CHECK_THAT(complaint("vllm:cpu_offload_params"), Says("has no value"));
}

TEST_CASE("Every listed default is accepted and changes nothing") {
  REQUIRE(list_policies().size() >= 15);
  for (const PolicyInfo& policy : list_policies()) {
    if (!applies_to(find_policy(policy.name), two_component_pipeline(), Machine())) continue;
    for (const OptionInfo& option : policy.options) {
      // The others describe what happens when the option is left out.
      const std::vector<OptionSpec>& specs = find_policy(policy.name).options;
      if (std::ranges::find(specs, option.name, &OptionSpec::name)->default_value.empty()) continue;
      CHECK(canonical(policy.name + ":" + option.name + "=" + option.default_value) ==
            canonical(policy.name));
    }
  }
}

TEST_CASE("There is no Python for what the libraries cannot run") {
  const Workload workload = two_component_pipeline();
  CHECK_FALSE(python_for(workload, "prefetch"));
  CHECK_FALSE(python_for(workload, "diffusers;encoder=prefetch"));
  CHECK_FALSE(python_for(workload, "diffusers;encoder=accelerate-model"));
  CHECK(python_for(workload, "accelerate-model") == "pipe.enable_model_cpu_offload()\n");
}

}  // namespace offsim
