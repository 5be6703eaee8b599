#pragma once

#include <cstddef>
#include <vector>

#include "offsim/schedules/policies/division.hpp"

// Which of SGLang's blocks get a copy in RAM, when it has no room for all (host_memory_budget.py).
namespace offsim::sglang {

// What SGLang is willing to fill of the free RAM.
Bytes room_for_copies(Bytes free_ram);

struct HostedModel {
  Division blocks;
  std::vector<std::size_t> by_worth;  // the blocks that need a home on the host, streamed ones first
  bool is_denoiser = false;
  bool can_be_mapped = false;  // its checkpoint holds the weights as they run
  Bytes staging;               // what shipping its blocks from there would pin
};

// Room for two of the list's largest block, whose tensors PyTorch's pinned cache rounds up.
Bytes staging_for(const Workload& workload, const Division& blocks, std::size_t first, std::size_t count);

// For each model, whether each block stays in the checkpoint's files. Denoisers choose first, then the
// largest. Pinned blocks are given up one by one, and pageable ones a model at a time.
std::vector<std::vector<bool>> blocks_left_in_files(const std::vector<HostedModel>& models, Bytes free_ram,
                                                    bool pins);

}  // namespace offsim::sglang
