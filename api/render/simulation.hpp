#pragma once

#include <string>

#include "offsim/api/plan.hpp"
#include "offsim/api/simulate.hpp"

// What simulate, check and plan print. The JSON is text, since a million passes would not fit as a tree.
namespace offsim {
inline namespace api {

std::string simulation_json(const Workload& workload, const Machine& machine, const Simulation& simulation);
std::string simulation_text(const Workload& workload, const Machine& machine, const Simulation& simulation);

std::string check_json(const Workload& workload, const Check& check);
std::string check_text(const Workload& workload, const Check& check);

std::string planning_json(const Workload& workload, const Planning& planning);

}  // namespace api
}  // namespace offsim
