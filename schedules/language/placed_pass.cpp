#include "offsim/schedules/language/placed_pass.hpp"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>

namespace offsim {
namespace {

class PassPlacer {
 public:
  PassPlacer(const Builder& builder, const Pass& pass, const Placement& placement, const Phase& phase)
      : builder_(builder),
        workload_(builder.workload()),
        steps_(pass.steps),
        placement_(placement),
        phase_(phase),
        site_of_(steps_.size(), kNoSite),
        placed_{.pass = &pass, .is_left_to_policy = std::vector<bool>(steps_.size())} {}

  PlacedPass run() {
    if (workload_.mixture) find_sites();
    for (ExpertSite& site : placed_.sites) describe(site);
    choose_processors();
    list_streamed();
    return std::move(placed_);
  }

 private:
  void find_sites() {
    std::map<TensorId, std::int32_t> fused;
    std::map<ModuleId, ExpertId> members;
    const std::vector<ExpertLayer>& layers = workload_.mixture->layers;
    for (std::int32_t layer = 0; layer < std::ssize(layers); ++layer) {
      for (const TensorId tensor : layers[layer].fused) fused[tensor] = layer;
      if (!layers[layer].fused.empty()) continue;
      std::int32_t expert = 0;
      for (const ModuleId member : workload_.modules[layers[layer].module].children)
        members[member] = {layer, expert++};
    }
    for (std::size_t at = 0; at < steps_.size(); ++at) {
      if (const auto* enter = std::get_if<step::Enter>(&steps_[at]); enter && members.contains(enter->module))
        at = add_member(members.at(enter->module), at);
      const auto* run = std::get_if<step::Run>(&steps_[at]);
      if (run == nullptr || builder_.kernel(run->kernel).experts == 0) continue;
      for (const TensorId tensor : run->reads) {
        if (fused.contains(tensor)) open_site(fused.at(tensor), at, false);
      }
      if (placed_.sites.empty()) continue;
      placed_.sites.back().fused_kernels.push_back(at);
      site_of_[at] = last_site();
    }
  }

  [[nodiscard]] std::int32_t last_site() const { return static_cast<std::int32_t>(placed_.sites.size()) - 1; }

  void open_site(std::int32_t layer, std::size_t at, bool starts_over) {
    if (starts_over || placed_.sites.empty() || placed_.sites.back().layer != layer)
      placed_.sites.push_back({.layer = layer, .first_step = at});
  }

  // Returns the step of its exit.
  std::size_t add_member(ExpertId id, std::size_t at) {
    const bool has_members = !placed_.sites.empty() && !placed_.sites.back().members.empty();
    open_site(id.layer, at, has_members && placed_.sites.back().members.back().expert >= id.expert);
    ExpertSite::Member& member = placed_.sites.back().members.emplace_back(ExpertSite::Member{id.expert});
    for (int depth = 0;; ++at) {
      const Step& each = steps_[at];
      if (std::holds_alternative<step::Allocate>(each) || std::holds_alternative<step::Free>(each)) continue;
      if (!std::holds_alternative<step::Sync>(each)) member.steps.push_back(at);
      site_of_[at] = last_site();
      if (std::holds_alternative<step::Enter>(each)) ++depth;
      if (std::holds_alternative<step::Exit>(each) && --depth == 0) return at;
    }
  }

  void describe(ExpertSite& site) {
    std::vector<std::size_t> steps = site.fused_kernels;
    for (ExpertSite::Member& member : site.members) {
      steps.insert(steps.end(), member.steps.begin(), member.steps.end());
      member.is_resident =
          std::ranges::all_of(tensors_of(workload_, workload_.mixture->layers[site.layer], member.expert),
                              [&](TensorId tensor) { return phase_.placings[tensor] == Placing::Resident; });
    }
    for (const std::size_t at : steps) {
      const auto* run = std::get_if<step::Run>(&steps_[at]);
      if (run == nullptr) continue;
      for (const TensorId tensor : run->reads) {
        site.is_cached |= phase_.placings[tensor] == Placing::Cached;
        site.is_resident &= phase_.placings[tensor] == Placing::Resident;
        site.is_streamed |= phase_.placings[tensor] == Placing::Streamed;
      }
    }
    for (const std::size_t at : steps) placed_.is_left_to_policy[at] = site.is_cached;
    placed_.follows_routers |= site.is_cached || (site.is_streamed && takes_only_chosen(site));
  }

  [[nodiscard]] bool takes_only_chosen(const ExpertSite& site) const {
    return site.members.empty() && !phase_.streams_ahead;
  }

  [[nodiscard]] Placing placing(const step::Run& run, TensorId tensor) const {
    return placing_for(workload_, builder_.kernel(run.kernel), tensor, placement_, phase_);
  }

  [[nodiscard]] bool uploads_cache(std::int32_t layer) const {
    if (phase_.uploads_caches) return *phase_.uploads_caches;
    const std::vector<DecoderWeight>& weights = workload_.decoder->layers[layer].weights;
    const auto first_matrix = std::ranges::find_if(weights, [](const auto& each) { return each.rows > 1; });
    return first_matrix != weights.end() && phase_.placings[first_matrix->tensor] == Placing::Streamed;
  }

  // None where nothing that it reads ties it down.
  [[nodiscard]] std::optional<Processor> own_processor(const step::Run& run) const {
    if (run.reads.empty()) {
      if (run.cache == kNoCache) return std::nullopt;
      if (placement_.caches.empty() || !placement_.caches[run.cache].on_host) return Processor::Gpu;
      const bool is_attention = builder_.kernel(run.kernel).kind == KernelKind::Attention;
      return is_attention && uploads_cache(run.cache) ? Processor::Gpu : Processor::Cpu;
    }
    const auto on_cpu = std::ranges::count_if(
        run.reads, [&](TensorId tensor) { return placing(run, tensor) == Placing::Cpu; });
    if (on_cpu == 0) return Processor::Gpu;
    return on_cpu == std::ssize(run.reads) ? Processor::Cpu : Processor::Both;
  }

  void choose_processors() {
    placed_.processors.assign(steps_.size(), Processor::Gpu);
    std::vector<std::size_t> undecided;
    bool follows_cpu = true;  // the pass's inputs are on the host
    const auto settle = [&](bool precedes_cpu) {
      for (const std::size_t at : std::exchange(undecided, {}))
        placed_.processors[at] = follows_cpu && precedes_cpu ? Processor::Cpu : Processor::Gpu;
    };
    bool has_decided = false;
    for (std::size_t at = 0; at < steps_.size(); ++at) {
      const auto* run = std::get_if<step::Run>(&steps_[at]);
      if (run == nullptr) continue;
      const std::optional<Processor> own = own_processor(*run);
      if (!own) {
        undecided.push_back(at);
        continue;
      }
      settle(own == Processor::Cpu);
      placed_.processors[at] = *own;
      follows_cpu = own != Processor::Gpu;
      has_decided = true;
    }
    settle(has_decided);
  }

  void list_streamed() {
    std::vector<std::size_t> latest;  // the uses of the last kernel that had any
    for (std::size_t at = 0; at < steps_.size(); ++at) {
      const auto* run = std::get_if<step::Run>(&steps_[at]);
      if (run == nullptr || placed_.is_left_to_policy[at]) continue;
      std::vector<std::size_t> uses;
      Bytes bytes;
      for (const TensorId tensor : run->reads) {
        if (placing(*run, tensor) != Placing::Streamed) continue;
        const auto is_its = [&](std::size_t use) { return placed_.streamed[use].tensor == tensor; };
        if (std::ranges::any_of(uses, is_its)) continue;
        const auto earlier = std::ranges::find_if(latest, is_its);
        uses.push_back(earlier != latest.end() ? *earlier : add_use(tensor, at));
        placed_.streamed[uses.back()].last_step = at;
        bytes += workload_.tensors[tensor].bytes;
      }
      placed_.largest_streamed = std::max(placed_.largest_streamed, bytes);
      if (!uses.empty()) latest = std::move(uses);
    }
  }

  std::size_t add_use(TensorId tensor, std::size_t at) {
    StreamedUse use{.tensor = tensor, .first_step = at};
    if (site_of_[at] != kNoSite) {
      const ExpertSite& site = placed_.sites[site_of_[at]];
      const std::vector<TensorId>& fused = workload_.mixture->layers[site.layer].fused;
      if (!site.members.empty()) use.known_from = site.first_step;
      if (takes_only_chosen(site) && std::ranges::count(fused, tensor) > 0) use.site = site_of_[at];
    }
    placed_.streamed.push_back(use);
    return placed_.streamed.size() - 1;
  }

  const Builder& builder_;
  const Workload& workload_;
  const std::vector<Step>& steps_;
  const Placement& placement_;
  const Phase& phase_;
  std::vector<std::int32_t> site_of_;
  PlacedPass placed_;
};

}  // namespace

bool is_look_up(const Kernel& kernel, const Tensor& tensor) {
  return kernel.kind == KernelKind::Elementwise && kernel.experts == 0 && !kernel.shape.empty() &&
         kernel.bytes < tensor.bytes;
}

std::vector<ExpertLoad> loads_at(const Workload& workload, const ExpertSite& site, TokenSpan tokens) {
  std::vector<ExpertLoad> chosen = chosen_experts(workload, static_cast<std::size_t>(site.layer), tokens);
  if (site.members.empty()) return chosen;
  std::vector<ExpertLoad> called;
  for (const ExpertSite::Member& member : site.members) {
    const auto load = std::ranges::lower_bound(chosen, member.expert, {}, &ExpertLoad::expert);
    called.push_back(load != chosen.end() && load->expert == member.expert ? *load
                                                                           : ExpertLoad{member.expert, 1});
  }
  return called;
}

Placing placing_for(const Workload& workload, const Kernel& kernel, TensorId tensor,
                    const Placement& placement, const Phase& phase) {
  if (kernel.kind == KernelKind::Matmul && std::ranges::count(placement.duplicated, tensor) > 0)
    return Placing::Resident;
  const Placing placing = phase.placings[tensor];
  const bool is_not_worth_uploading =
      placing == Placing::Streamed && is_look_up(kernel, workload.tensors[tensor]);
  return is_not_worth_uploading ? Placing::Cpu : placing;
}

PlacedPass place_pass(const Builder& builder, const Pass& pass, const Placement& placement,
                      const Phase& phase) {
  return PassPlacer(builder, pass, placement, phase).run();
}

}  // namespace offsim
