#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <vector>

#include "offsim/schedules/policy.hpp"

namespace offsim::diffusers {

// How releases differ, from diffusers/hooks/group_offloading.py of each.
struct Release {
  explicit Release(const std::string& version);

  bool waits_for_last_group;      // from 0.35
  bool copy_back_always_blocks;   // from 0.35
  bool allows_leaf_root;          // from 0.35: a root that is itself a Linear or a convolution
  bool records_copy_stream;       // 0.35 only: record_stream marks the wrong stream
  bool reads_files_twice;         // 0.35 to 0.38, without a stream
  bool has_block_modules;         // from 0.36, which also changes what the top-level group lists
  bool has_fallback_load;         // from 0.37
  bool embedding_is_leaf;         // from 0.37
  bool waits_before_disk_unload;  // from 0.41
};

struct Config {
  Config(const Workload& workload, ComponentId component, const Options& options);

  Release release;
  bool leaf_level;
  std::size_t blocks_per_group;
  bool use_stream;
  bool record_stream;
  bool low_cpu_mem_usage;
  bool non_blocking;
  bool disk;
  std::set<std::string, std::less<>> block_modules;
};

std::vector<OptionSpec> option_specs();
void settle(const Workload& workload, const std::vector<ComponentId>& components, Options& options,
            std::vector<std::string>& notes);
void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code);

}  // namespace offsim::diffusers
