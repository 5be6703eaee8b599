#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "offsim/schedules/varying/varying.hpp"
#include "offsim/workloads/language/mixture.hpp"

// Where a pass calls experts, and how it runs with other experts chosen.
namespace offsim::routing {

struct ExpertCall {
  ModuleId expert;
  StepRange steps;
  std::int64_t tokens = 0;  // the rows of its first product; 0 where shapes are unknown
};

// One round of calls of a list's members, in the list's order.
struct Site {
  ModuleId list;
  std::vector<ExpertCall> calls;
};

// Tokens for each member of a site's list; kIdle for one that is not called.
using Loads = std::vector<std::int64_t>;
inline constexpr std::int64_t kIdle = -1;

class Rerouter {
 public:
  explicit Rerouter(Workload& workload);

  [[nodiscard]] std::vector<Site> sites_in(const Pass& pass) const;
  // The code between the experts' calls stays as recorded, since it handles the same tokens in all.
  Pass reroute(const Pass& pass, const std::vector<Site>& sites, const std::vector<Loads>& loads);

 private:
  struct Counterparts {
    std::map<ModuleId, ModuleId> modules;
    std::map<TensorId, TensorId> tensors;
  };

  const Counterparts& counterparts(ModuleId from, ModuleId to);
  std::vector<Step> call_as(const Pass& pass, const ExpertCall& call, ModuleId expert, std::int64_t tokens);
  KernelId kernel_for(KernelId id, std::int64_t recorded_tokens, std::int64_t tokens);

  Workload& workload_;
  std::map<ModuleId, std::pair<ModuleId, std::size_t>> places_;  // each expert's list and position
  std::map<std::pair<ModuleId, ModuleId>, Counterparts> counterparts_;
  std::map<std::tuple<KernelId, std::int64_t, std::int64_t>, KernelId> kernels_;
};

// Makes the kernels that read several experts at once follow the Mixture, whose layers were `before`.
void adapt_fused_kernels(Workload& workload, const std::vector<ExpertLayer>& before);

}  // namespace offsim::routing
