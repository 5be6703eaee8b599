#include "offsim/sim/plan/layout.hpp"

#include <array>
#include <bit>
#include <numeric>
#include <span>

namespace offsim::planning {
namespace {

// Which of the sizes fill `room`, spread evenly over the list. Tiny ones go first: left out, they would
// cost a hook and save nothing.
std::vector<bool> spread_into(const std::vector<Bytes>& sizes, Bytes room) {
  constexpr std::int64_t kTinyFraction = 16;  // of the mean
  const Bytes total = std::accumulate(sizes.begin(), sizes.end(), Bytes());
  std::vector<bool> inside(sizes.size(), total <= room);
  if (total <= room || room <= Bytes(0)) return inside;

  Bytes left = total;
  const auto take = [&](std::size_t index) {
    if (inside[index] || sizes[index] > room) return false;
    inside[index] = true;
    room -= sizes[index];
    left -= sizes[index];
    return true;
  };
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (sizes[index].count() < total.count() / kTinyFraction / std::ssize(sizes)) take(index);
  }
  const double share = room.real() / left.real();
  double credit = 0;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (inside[index]) continue;
    credit += share * sizes[index].real();
    if (credit > 0 && take(index)) credit -= sizes[index].real();
  }
  for (std::size_t index = 0; index < sizes.size(); ++index) take(index);
  return inside;
}

// Gives `home` to as many homeless groups as `room` holds, those that move in every pass first.
void house(Grouping& grouping, Home home, Bytes& room) {
  for (const bool kept : {false, true}) {
    std::vector<std::size_t> groups;
    std::vector<Bytes> sizes;
    for (std::size_t group = 1; group < grouping.sized.size(); ++group) {
      if (grouping.homes[group] != Home::Disk || (grouping.sized[group].keep == Keep::Stage) != kept)
        continue;
      groups.push_back(group);
      sizes.push_back(grouping.sized[group].bytes);
    }
    const std::vector<bool> inside = spread_into(sizes, room);
    for (std::size_t index = 0; index < groups.size(); ++index) {
      if (!inside[index]) continue;
      grouping.homes[groups[index]] = home;
      room -= sizes[index];
    }
  }
}

void choose_homes(Grouping& grouping, const Allowance& allowance) {
  constexpr Bytes kUnlimited{std::numeric_limits<std::int64_t>::max()};
  const bool limited = allowance.ram || allowance.pinned;
  grouping.homes.assign(grouping.sized.size(), limited ? Home::Disk : Home::Pinned);
  if (!limited) return;
  Bytes ram = allowance.ram.value_or(kUnlimited);
  Bytes pinned = std::min(ram, allowance.pinned.value_or(kUnlimited));
  Bytes all;
  Bytes largest;
  for (const SizedGroup& sized : std::span(grouping.sized).subspan(1)) {
    all += sized.bytes;
    largest = std::max(largest, sized.bytes);
  }
  if (all > pinned && allowance.staging) {  // two blocks, which PyTorch rounds up to a power of two
    const Bytes staging = Bytes(static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(largest.count()))) * 2;
    ram -= std::min(ram, staging);
    pinned -= std::min(pinned, staging);
  }
  Bytes room = pinned;
  house(grouping, Home::Pinned, room);
  room += ram - pinned;
  house(grouping, Home::Pageable, room);
}

std::vector<Keep> keeps_of(const Profile& profile, const Layout& layout, Bytes lasting) {
  std::vector<Keep> keeps;
  keeps.reserve(layout.items.size());
  std::vector<Bytes> sizes;
  for (const Choice& choice : layout.items) {
    if (choice.keep == Keep::Run) sizes.push_back(profile.items[keeps.size()].footprint);
    keeps.push_back(choice.keep);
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
                    .depth = layout.depth,
                    .staging = allowance.staging,
                    .arena = allowance.arena};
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
      if (before && layout.items[index].joins && profile.items[*before].passes == item.passes) {
        group = grouping.group_of[*before];
      } else {
        group = static_cast<std::int32_t>(grouping.sized.size());
        grouping.sized.push_back({.keep = keeps[index]});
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
  choose_homes(grouping, allowance);
  return grouping;
}

ComponentPlan component_plan(const Profile& profile, const Grouping& grouping) {
  ComponentPlan plan{.buffer = grouping.buffer, .depth = grouping.depth};
  for (std::size_t group = 0; group < grouping.sized.size(); ++group)
    plan.groups.push_back({.keep = grouping.sized[group].keep, .home = grouping.homes[group]});
  plan.groups.front().tensors = profile.fixed;
  for (std::size_t index = 0; index < profile.items.size(); ++index) {
    std::vector<TensorId>& tensors = plan.groups[grouping.group_of[index]].tensors;
    tensors.insert(tensors.end(), profile.items[index].tensors.begin(), profile.items[index].tensors.end());
  }
  return plan;
}

}  // namespace offsim::planning
