#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "offsim/schedules/policy.hpp"

// A policy that is written in another language. It is told a component's calls as plain data and answers with
// plain data, so no mistake in it can reach the builder. docs/policies.md says what each move does.
namespace offsim::scripted {

enum class Granularity : std::uint8_t { Block, Leaf, Expert };

// For each call of a layer of experts: the tokens of each expert that is then entered.
using Choices = std::vector<std::vector<std::int32_t>>;

// Consecutive passes of one component.
struct Turn {
  std::string component;
  std::vector<std::string> unit_names;
  std::vector<std::int64_t> unit_bytes;
  // Of each distinct pass: u where unit u is entered, and ~u where it is left.
  std::vector<std::vector<std::int32_t>> calls;
  std::vector<std::int32_t> passes;                                 // positions in `calls`
  std::vector<std::pair<std::int32_t, std::int32_t>> unit_experts;  // layer and number, if units are experts
  std::vector<Choices> choices;  // of each distinct pass, where the policy is told of them
};

struct Move {
  enum class Kind : std::uint8_t { Upload, Wait, Drop, CopyBack, RunOnCpu };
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

using Writer = std::function<Script(const Turn&)>;

// `write` may be called from several threads. A policy that `wants_choices` is told of them on lists too.
Policy policy_of(std::string name, Granularity granularity, Writer write, bool wants_choices = false);

// Refuses a script that does not fit the turn.
void check_script(const Script& script, const Turn& turn);

Hooks hooks_on_routed_experts(const Target& target, const Writer& write);

}  // namespace offsim::scripted
