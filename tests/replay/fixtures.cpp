#include "fixtures.hpp"

#include <fmt/format.h>

#include "offsim/workloads/load.hpp"

namespace offsim {

Workload equal_blocks(int count, const std::string& bytes, double compute_ms, int steps) {
  std::string table = "name,bytes,compute_ms\n";
  for (int block = 0; block < count; ++block)
    table += fmt::format("blocks.{},{},{}\n", block, bytes, compute_ms);
  Workload workload = parse_layer_table(table, "blocks.csv");
  set_steps(workload, steps);
  return workload;
}

std::string plan_with_reader(int ring_bytes) {
  return fmt::format(
      R"({{"format": "offsim-plan", "version": 1, "pageable": "blocks.0", "disk": ["blocks.1", "blocks.2", "blocks.3", "blocks.4"], "read_ahead": {}}})",
      ring_bytes);
}

}  // namespace offsim
