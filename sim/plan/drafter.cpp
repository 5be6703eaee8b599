#include "offsim/sim/plan/drafter.hpp"

#include <numeric>

#include "offsim/schedules/loading.hpp"
#include "offsim/sim/plan/homes.hpp"

namespace offsim::planning {
namespace {

constexpr std::int64_t kMostSearchedItems = 2400;
constexpr std::int64_t kCoarseItems = 1000;  // about as many are left of more than that

// Limits that the component cannot reach would only slow the search.
HostRoom where_short(const HostRoom& host, Bytes footprint) {
  return host.ram.value_or(footprint) < footprint || host.pinned.value_or(footprint) < footprint ? host
                                                                                                 : HostRoom();
}

void take_host_memory(const Grouping& grouping, bool takes_ram, Plan& plan, HostRoom& host) {
  if (grouping.ring > plan.read_ahead) host.take(grouping.ring, plan.read_ahead = grouping.ring);
  for (std::size_t group = 1; group < grouping.sized.size(); ++group) {
    const Bytes bytes = grouping.sized[group].bytes;
    const Home home = grouping.homes[group];
    host.take(takes_ram && home != Home::Disk ? bytes : Bytes(), home == Home::Pinned ? bytes : Bytes());
  }
}

}  // namespace

Drafter::Drafter(const Workload& workload, const Machine& machine)
    : workload_(workload), machine_(machine), host_(host_room(machine)) {
  Bytes largest;
  for (const ComponentId id : workload.components.ids())
    largest = std::max(largest, profiles_.emplace_back(profile_of(workload, id, machine)).largest);
  mapped_ = host_.ram && *host_.ram < totals(workload).weight_bytes + largest;
  for (const Profile& profile : profiles_) {
    coarse_.emplace_back();
    if (std::ssize(profile.items) > kMostSearchedItems)
      coarse_.back() = coarsened(profile, Bytes(profile.footprint.count() / kCoarseItems));
  }
}

DraftOptions Drafter::first_options() const {
  return {.packings = std::vector(profiles_.size(), Packing::Roomy),
          .device_reserve = std::vector<Bytes>(profiles_.size()),
          .arena = machine_.caching_allocators,
          .mapped = mapped_};
}

// What loading has copied into RAM gains nothing from the disk, and leaves less for the rest.
bool Drafter::is_copied(const Profile& profile) const {
  return !can_stay_in_files(workload_, workload_.components[profile.component]);
}

std::vector<MemoryDemand> Drafter::demands_of(DraftOptions& options, Bytes usable) const {
  std::vector<MemoryDemand> demands;
  for (const Profile& profile : profiles_) {
    Packing& packing = options.packings[demands.size()];
    Bytes& reserve = options.device_reserve[demands.size()];
    const auto room = [&] {
      return usable - reserve -
             (packing == Packing::Roomy ? profile.activations.roomy : profile.activations.least);
    };
    while (packing != Packing::Lean && room() < profile.least_buffer) {
      packing = packing == Packing::Roomy ? Packing::Tight : Packing::Lean;
      reserve = Bytes();
    }
    demands.push_back({room(), std::min(room(), profile.largest * options.buffer_items)});
  }
  return demands;
}

std::optional<Drafter::Part> Drafter::searched_part(const Profile& profile, const Allowance& allowance,
                                                    Effort effort) const {
  constexpr std::int64_t kLeastCoarseRoom = 4;  // items
  const std::optional<Profile>& coarse = coarse_[profile.component.index];
  const Profile& searched =
      coarse && coarse->least_buffer * kLeastCoarseRoom <= allowance.device ? *coarse : profile;
  const bool matters = profile.calls > 1 || profiles_.size() == 1 || profile.items.size() < kFewItems;
  std::optional<Grouping> grouping = search(searched, allowance, machine_, matters ? effort : Effort::Quick);
  if (!grouping) return std::nullopt;
  return Part{component_plan(searched, *grouping), std::move(*grouping)};
}

Drafter::Part Drafter::lean_part(const Profile& profile, Allowance allowance) const {
  const Lean& way = lean()[profile.component.index];
  Layout layout{.items = std::vector<Choice>(profile.items.size())};
  if (way.pooled) layout.depth = 0;
  allowance.device = profile.least_buffer;
  allowance.lasting = Bytes();
  if (allowance.spills()) spread_homes(profile, allowance, {}, layout);
  Grouping grouping = group_items(profile, layout, allowance).value();
  Part part{component_plan(profile, grouping), std::move(grouping)};
  part.plan.activations = way.block;
  part.plan.pooled = way.pooled;
  return part;
}

// A component that fits the memory which another needs in any case has nothing to search for.
const std::vector<Lean>& Drafter::lean() const {
  std::call_once(found_lean_, [&] {
    std::vector<Lean> ways;
    ways.reserve(profiles_.size());
    for (const Profile& profile : profiles_) ways.push_back(lean_with_buffer(profile, machine_));
    std::vector<std::size_t> order(ways.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::size_t index) { return ways[index].memory; });
    Bytes needed;
    for (const std::size_t index : order) {
      if (ways[index].memory > needed) ways[index] = leanest_way(workload_, profiles_[index], machine_);
      needed = std::max(needed, ways[index].memory);
    }
    lean_ = std::move(ways);
  });
  return lean_;
}

std::optional<Plan> Drafter::draft(DraftOptions& options, Bytes memory, Effort effort) const {
  Bytes fixed;
  for (const Profile& profile : profiles_) fixed += profile.fixed_footprint;
  // The residents and a buffer are each rounded up.
  const Bytes rounding = machine_.caching_allocators ? kArenaGrain * 2 : Bytes();
  const std::vector<MemoryDemand> demands = demands_of(options, memory - fixed - rounding);

  HostRoom host = host_;
  host.take(options.ram_reserve, options.pinned_reserve);
  for (const Profile& profile : profiles_)
    host.take(is_copied(profile) ? profile.footprint : Bytes(), Bytes());

  std::vector<Bytes> shares(profiles_.size());
  if (std::ranges::max(options.packings) != Packing::Lean) {
    shares = profiles_.size() == 1
                 ? std::vector{demands.front().room}
                 : lasting_shares(profiles_, demands, machine_, options.cached ? HostRoom() : host);
  }
  const Bytes all_shares = std::accumulate(shares.begin(), shares.end(), Bytes());

  Plan plan{.arena = options.arena, .mapped = options.mapped};
  plan.components.resize(profiles_.size());
  for (const std::size_t index : by_calls(profiles_)) {
    const Profile& profile = profiles_[index];
    const bool cached = options.cached && !is_copied(profile);
    const HostRoom own{is_copied(profile) ? std::nullopt : host.ram, host.pinned};
    const Allowance allowance{
        .device = demands[index].room - (all_shares - shares[index]),
        .lasting = shares[index],
        .host = cached ? own : where_short(own, profile.footprint),
        .ring = plan.read_ahead > Bytes(0) ? std::optional(plan.read_ahead) : std::nullopt,
        .arena = options.arena,
        .cached = cached,
        .turns = options.turns};
    const Packing packing = options.packings[index];
    std::optional<Part> part =
        packing == Packing::Lean ? lean_part(profile, allowance) : searched_part(profile, allowance, effort);
    if (!part) return std::nullopt;
    if (packing == Packing::Roomy) part->plan.activations = profile.activations.block;
    take_host_memory(part->grouping, !is_copied(profile), plan, host);
    plan.components[profile.component] = std::move(part->plan);
  }
  const auto is_unpinned = [](const WeightGroup& group) {
    return group.keep != Keep::Run && group.home != Home::Pinned;
  };
  plan.staging =
      plan.read_ahead > Bytes(0) || std::ranges::none_of(plan.components, [&](const ComponentPlan& own) {
        return std::ranges::any_of(own.groups, is_unpinned);
      });
  return plan;
}

Plan Drafter::all_resident() const {
  Plan plan{.arena = machine_.caching_allocators, .mapped = mapped_};
  for (const Profile& profile : profiles_) {
    ComponentPlan own{.groups = {{profile.fixed, Keep::Run}}, .activations = profile.activations.block};
    for (const Item& item : profile.items) own.groups.push_back({item.tensors, Keep::Run});
    plan.components.add(std::move(own));
  }
  return plan;
}

Plan Drafter::leanest() const {
  const bool pins = !host_.pinned || *host_.pinned >= totals(workload_).weight_bytes;
  const Home home = mapped_ ? Home::Disk : pins ? Home::Pinned : Home::Pageable;
  Plan plan{.arena = machine_.caching_allocators, .mapped = mapped_, .staging = false};
  for (const Profile& profile : profiles_) {
    ComponentPlan own = lean_part(profile, {.arena = plan.arena}).plan;
    for (WeightGroup& group : own.groups) group.home = home;
    plan.components.add(std::move(own));
  }
  return plan;
}

}  // namespace offsim::planning
