#include "offsim/sim/plan/spread.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace offsim::planning {
namespace {

// A leaky bucket: credit grows by `rate` in a pass, and moving a piece spends its bytes. Credit that the
// buffer could not hold is lost. Returns the bytes of the optional pieces that it moves.
Bytes move_at_rate(std::span<Piece> pieces, double rate, double depth) {
  double credit = 0;
  double position = 0;
  Bytes moved;
  for (Piece& piece : pieces) {
    const double bytes = piece.bytes.real();
    credit = std::min(credit + rate * (piece.position - position), std::max(depth, bytes));
    position = piece.position;
    if (piece.is_optional) piece.moves = 2 * credit >= bytes;
    if (!piece.moves) continue;
    credit = std::max(credit - bytes, -depth);
    if (piece.is_optional) moved += piece.bytes;
  }
  return moved;
}

}  // namespace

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

void spread_over_time(std::span<Piece> pieces, Bytes wanted, Bytes depth) {
  constexpr int kHalvings = 12;
  constexpr double kMostRate = 8;  // times all bytes
  double low = wanted.real() / 2;
  double high = 0;
  for (const Piece& piece : pieces) high += kMostRate * piece.bytes.real();
  for (int halving = 0; halving < kHalvings; ++halving) {
    const double rate = std::sqrt(low * high);
    if (move_at_rate(pieces, rate, depth.real()) < wanted) {
      low = rate;
    } else {
      high = rate;
    }
  }
  wanted -= move_at_rate(pieces, high, depth.real());
  // Pieces that share one instant get no credit at any rate.
  for (std::size_t index = pieces.size(); index-- > 0 && wanted > Bytes(0);) {
    Piece& piece = pieces[index];
    if (piece.is_optional && !std::exchange(piece.moves, true)) wanted -= piece.bytes;
  }
}

}  // namespace offsim::planning
