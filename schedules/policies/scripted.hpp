#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "offsim/schedules/policy.hpp"

// A policy that is written in another language. It is told a component's calls as plain data and answers with
// plain data, so no mistake in it can reach the builder. docs/python-policies.md says what each move does.
namespace offsim::scripted {

enum class Granularity : std::uint8_t { Block, Leaf, Expert };

// Consecutive passes of one component.
struct Turn {
  std::string component;
  std::vector<std::string> unit_names;
  std::vector<std::int64_t> unit_bytes;
  // Of each distinct pass: u where unit u is entered, and ~u where it is left.
  std::vector<std::vector<std::int32_t>> calls;
  std::vector<std::int32_t> passes;  // positions in `calls`
};

struct Move {
  enum class Kind : std::uint8_t { Upload, Wait, Drop, CopyBack };
  std::int32_t call = 0;  // the position in its pass's calls at which it is made
  Kind kind = Kind::Upload;
  std::int32_t unit = 0;
  std::int32_t stream = 0;
  bool blocking = false;
};

struct Script {
  std::vector<Move> set_up;
  std::vector<std::vector<Move>> moves;  // of each distinct pass
  std::vector<std::int32_t> passes;      // positions in `moves`, one for each of the turn's passes
  bool looked_ahead = false;
};

inline constexpr std::int32_t kMostStreams = 64;

// `write` may be called from several threads.
Policy policy_of(std::string name, Granularity granularity, std::function<Script(const Turn&)> write);

}  // namespace offsim::scripted
