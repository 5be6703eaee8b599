#include "offsim/sim/plan/layout.hpp"

#include <array>

#include "offsim/sim/plan/homes.hpp"
#include "offsim/sim/plan/spread.hpp"

namespace offsim::planning {
namespace {

std::vector<Keep> keeps_of(const Profile& profile, const Layout& layout, Bytes lasting) {
  std::vector<Keep> keeps;
  keeps.reserve(layout.items.size());
  std::vector<Bytes> sizes;
  for (const Choice& choice : layout.items) {
    if (choice.keep == Keep::Run) sizes.push_back(profile.items[keeps.size()].footprint);
    keeps.push_back(choice.stays != 0 ? Keep::Pass : choice.keep);
  }
  const std::vector<bool> lasts = spread_into(sizes, lasting);
  std::size_t next = 0;
  for (Keep& keep : keeps) {
    if (keep == Keep::Run && !lasts[next++]) keep = Keep::Stage;
  }
  return keeps;
}

}  // namespace

std::optional<Grouping> group_items(const Profile& profile, const Layout& layout,
                                    const Allowance& allowance) {
  Grouping grouping{.sized = {{.keep = Keep::Run}},
                    .tensors = {0},
                    .first_items = {0},
                    .depth = layout.depth,
                    .period = layout.period,
                    .arena = allowance.arena,
                    .cached = allowance.cached};
  grouping.group_of.reserve(profile.items.size());
  const std::vector<Keep> keeps = keeps_of(profile, layout, allowance.lasting);
  std::array<std::optional<std::size_t>, 3> latest;  // item of each Keep but Run
  Bytes staying;
  Bytes moving;
  for (std::size_t index = 0; index < keeps.size(); ++index) {
    const Item& item = profile.items[index];
    if (layout.items[index].keep == Keep::Run) {
      staying += item.footprint;
    } else {
      moving += item.footprint;
    }
    std::int32_t group = 0;
    if (keeps[index] != Keep::Run) {
      const auto before = std::exchange(latest.at(static_cast<std::size_t>(keeps[index])), index);
      const std::uint32_t stays = layout.items[index].stays;
      if (before && layout.items[index].joins && profile.items[*before].passes == item.passes &&
          layout.items[*before].stays == stays) {
        group = grouping.group_of[*before];
      } else {
        group = static_cast<std::int32_t>(grouping.sized.size());
        grouping.sized.push_back({.keep = keeps[index], .stays = stays});
        grouping.first_items.push_back(index);
        grouping.tensors.push_back(0);
      }
    }
    grouping.group_of.push_back(group);
    grouping.sized[group].bytes += item.bytes;
    grouping.tensors[group] += static_cast<std::int32_t>(item.tensors.size());
  }
  if (staying > allowance.device) return std::nullopt;
  const Bytes room = allowance.device - staying;
  grouping.buffer = moving == Bytes(0) ? moving : std::min(room, layout.buffer.value_or(room));
  choose_homes(layout, allowance, grouping);
  return grouping;
}

ComponentPlan component_plan(const Profile& profile, const Grouping& grouping) {
  ComponentPlan plan{.buffer = grouping.buffer, .depth = grouping.depth};
  for (std::size_t group = 0; group < grouping.sized.size(); ++group) {
    const SizedGroup& sized = grouping.sized[group];
    plan.groups.push_back({.keep = sized.keep, .home = grouping.homes[group], .stays = sized.stays});
    if (sized.stays != 0) plan.period = grouping.period;
  }
  plan.groups.front().tensors = profile.fixed;
  for (std::size_t index = 0; index < profile.items.size(); ++index) {
    std::vector<TensorId>& tensors = plan.groups[grouping.group_of[index]].tensors;
    tensors.insert(tensors.end(), profile.items[index].tensors.begin(), profile.items[index].tensors.end());
  }
  return plan;
}

}  // namespace offsim::planning
