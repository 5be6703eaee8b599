#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "offsim/core/units.hpp"

namespace offsim {

struct LayerRow {
  std::string name;
  Bytes bytes;
  Nanoseconds time;
};

// The first row of a layer table that sums up others, by its name or by its figures.
std::optional<std::size_t> find_total_row(const std::vector<LayerRow>& rows);

}  // namespace offsim
