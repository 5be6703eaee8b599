#include <nlohmann/json.hpp>

#include "command.hpp"
#include "offsim/api/render/listing.hpp"

namespace offsim::cli {
namespace {

ExitStatus run_list(const Arguments& arguments) {
  arguments.wants_json() ? print_json(listing_json()) : print(listing_text());
  return kAnswered;
}

}  // namespace

Command list_command() {
  return {"list", "List workloads, GPUs and schedules with their options", {}, run_list};
}

}  // namespace offsim::cli
