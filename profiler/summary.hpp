#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "offsim/core/timeline.hpp"

namespace offsim::recorded {

struct Totals {
  std::int64_t kernels = 0;
  Nanoseconds kernel_time;
  Bytes h2d_bytes, d2h_bytes;
  Nanoseconds h2d_time, d2h_time;
};

// The work issued directly in all the ranges of one name, and not in ranges inside them.
struct LayerTotals : Totals {
  std::optional<std::string> name;  // none for the work outside every range
};

struct Summary : Totals {
  std::int64_t streams = 0;         // that ran something
  std::int64_t stream_ids = 0;      // their pairs of device and number, which processes can share
  Nanoseconds span;                 // from the first start on a GPU to the last end
  std::vector<LayerTotals> layers;  // in order of first appearance, then the work outside them
};

Summary summarize(const Timeline& run);

}  // namespace offsim::recorded
