#pragma once

#include <cstdint>
#include <string>

#include "offsim/workloads/language/decoder.hpp"
#include "offsim/workloads/quantization/gguf_types.hpp"

// What llama.cpp allocates besides the weights.
namespace offsim {

inline constexpr Bytes kGgmlActivationBytes{4};

// As ggml names them. Empty: the Decoder's, or else f16.
struct CacheTypes {
  std::string keys;
  std::string values;
};

const GgufType& ggml_cache_type(const Decoder& decoder, const std::string& name);

// The keys and values of one token in one layer.
Bytes ggml_cell_bytes(const Decoder& decoder, const LayerCache& cache, const CacheTypes& types);

// The largest graph that a runtime reserves memory for.
struct GgmlExtent {
  std::int64_t tokens = 1;         // of all sequences
  std::int64_t cells = 1;          // that a token can attend to
  std::int64_t sliding_cells = 0;  // the same in a sliding layer
  CacheTypes types;
  Bytes uploaded_in_mixer;  // the largest weight, or cache, that is uploaded for one kernel
  Bytes uploaded_in_feed_forward;
};

// The compute buffer: the most that the graph's activations take at once, with logits for one token of each
// sequence, as in llama-server.
Bytes ggml_working_memory(const Workload& workload, const GgmlExtent& extent);

}  // namespace offsim
