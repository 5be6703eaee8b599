#include "offsim/sim/plan/homes.hpp"

#include <limits>
#include <span>

#include "offsim/sim/plan/spread.hpp"

namespace offsim::planning {
namespace {

// For groups.
struct Rooms {
  Bytes pinned;
  Bytes ram;  // pinned or not
  Bytes ring;
};

Rooms rooms_beside(Bytes ring, const Allowance& allowance) {
  constexpr Bytes kUnlimited{std::numeric_limits<std::int64_t>::max()};
  const Bytes ram = allowance.host.ram.value_or(kUnlimited);
  const Bytes pinned = std::min(ram, allowance.host.pinned.value_or(kUnlimited));
  const Bytes paid = allowance.ring ? Bytes() : std::min(ring, pinned);
  if (allowance.cached) return {.ring = allowance.ring.value_or(paid)};
  return {pinned - paid, ram - paid, allowance.ring.value_or(paid)};
}

// Moves a group to a better home if that has room.
bool move_in(std::size_t group, Home home, Rooms& rooms, Grouping& grouping) {
  const Bytes bytes = grouping.sized[group].bytes;
  const Bytes ram = grouping.homes[group] == Home::Disk ? bytes : Bytes();
  const Bytes pinned = home == Home::Pinned ? bytes : Bytes();
  if (ram > rooms.ram || pinned > rooms.pinned) return false;
  rooms.ram -= ram;
  rooms.pinned -= pinned;
  grouping.homes[group] = home;
  return true;
}

void fill_home(Home from, Home to, bool kept, Rooms& rooms, Grouping& grouping) {
  std::vector<std::size_t> groups;
  std::vector<Bytes> sizes;
  for (std::size_t group = 1; group < grouping.sized.size(); ++group) {
    if (grouping.homes[group] != from || (grouping.sized[group].keep == Keep::Stage) != kept) continue;
    groups.push_back(group);
    sizes.push_back(grouping.sized[group].bytes);
  }
  const std::vector<bool> inside = spread_into(sizes, to == Home::Pinned ? rooms.pinned : rooms.ram);
  for (std::size_t index = 0; index < groups.size(); ++index) {
    if (inside[index]) move_in(groups[index], to, rooms, grouping);
  }
}

// Groups that ask for a home come first, then the others that move in every pass. Returns the RAM that is
// left.
Bytes house(const Layout& layout, Rooms rooms, Grouping& grouping) {
  std::ranges::fill(grouping.homes, Home::Disk);
  for (std::size_t group = 1; group < grouping.sized.size(); ++group) {
    const Home wanted = layout.items[grouping.first_items[group]].home;
    if (grouping.sized[group].keep == Keep::Stage || wanted == Home::Disk) continue;
    if (!move_in(group, wanted, rooms, grouping)) move_in(group, Home::Pageable, rooms, grouping);
  }
  for (const bool kept : {false, true}) {
    fill_home(Home::Disk, Home::Pageable, kept, rooms, grouping);
    fill_home(Home::Pageable, Home::Pinned, kept, rooms, grouping);
  }
  return rooms.ram;
}

// Tensors on disk that move together and pass the ring by are gathered in RAM first; see Sources::upload.
Bytes largest_temporary(const Grouping& grouping) {
  Bytes largest;
  for (std::size_t group = 1; group < grouping.sized.size(); ++group) {
    const Bytes bytes = grouping.sized[group].bytes;
    if (grouping.homes[group] == Home::Disk && bytes > grouping.ring && grouping.tensors[group] > 1)
      largest = std::max(largest, bytes);
  }
  return largest;
}

}  // namespace

void choose_homes(const Layout& layout, const Allowance& allowance, Grouping& grouping) {
  Bytes all;
  Bytes largest;
  for (const SizedGroup& sized : std::span(grouping.sized).subspan(1)) {
    all += sized.bytes;
    largest = std::max(largest, sized.bytes);
  }
  const bool pins_all = all <= rooms_beside(Bytes(), allowance).pinned;
  grouping.homes.assign(grouping.sized.size(), pins_all ? Home::Pinned : Home::Disk);
  if (pins_all) return;
  const Rooms rooms = rooms_beside(layout.ring.value_or(largest * 2), allowance);
  grouping.ring = rooms.ring;
  for (Bytes reserve;;) {
    const Bytes room = house(layout, {rooms.pinned, std::max(rooms.ram - reserve, Bytes())}, grouping);
    const Bytes temporary = largest_temporary(grouping);
    if (temporary <= reserve + room) return;
    reserve = temporary;
  }
}

void spread_homes(const Profile& profile, const Allowance& allowance, const Staging& staging,
                  Layout& layout) {
  Allowance pinning_all = allowance;
  pinning_all.host = {};
  pinning_all.cached = false;
  const std::optional<Grouping> grouping = group_items(profile, layout, pinning_all);
  if (!grouping) return;
  const std::optional<Bytes> limit = allowance.ring > Bytes(0) ? allowance.ring : staging.largest;
  std::vector<Piece> pieces;
  std::vector<std::size_t> items;
  Bytes all;
  Bytes largest;
  for (std::size_t group = 1; group < grouping->sized.size(); ++group) {
    const SizedGroup& sized = grouping->sized[group];
    const bool is_small = !limit || sized.bytes <= *limit;
    if (is_small) largest = std::max(largest, sized.bytes);
    if (sized.keep == Keep::Stage) continue;
    const std::size_t item = items.emplace_back(grouping->first_items[group]);
    pieces.push_back({profile.items[item].position, sized.bytes, false, is_small});
    layout.items[item].home = Home::Pinned;
    all += sized.bytes;
  }
  layout.ring = largest * staging.ring_groups;
  const Rooms rooms = rooms_beside(*layout.ring, allowance);
  for (const auto& [home, room] : {std::pair{Home::Disk, rooms.ram}, {Home::Pageable, rooms.pinned}}) {
    if (all <= room) continue;
    spread_over_time(pieces, all - room, std::max(rooms.ring, largest));
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      Piece& piece = pieces[index];
      if (!piece.is_optional || !piece.moves) continue;
      piece.is_optional = false;
      layout.items[items[index]].home = home;
      all -= piece.bytes;
    }
  }
}

}  // namespace offsim::planning
