#pragma once

#include <cstdint>
#include <map>

#include "offsim/workloads/workload.hpp"

// The weights that a quantiser could take, and what their names and products say about them.
namespace offsim {

enum class MatrixRole : std::uint8_t {
  Other,
  Embedding,  // of tokens
  Output,     // the last projection of a language model, tied to the embedding or not
  Query,
  Key,
  Value,  // also projections that hold the values among other things
  AttentionOutput,
  Up,  // gates too
  Down,
  Router,
  Vision,  // anything in the image encoder of a language model
  Filter,  // of a convolution
};

struct Matrix {
  MatrixRole role = MatrixRole::Other;
  std::int64_t elements = 0;
  std::int64_t columns = 0;  // the length of a row; 0 where no product shows it
  std::int64_t layer = 0;
  std::int64_t experts = 0;  // of its layer, if it is one of them or holds them all
  bool is_in_block = false;
  bool is_looked_up = false;  // an Embedding owns it
};

using Matrices = std::map<TensorId, Matrix>;

// Those in 16 or 32 bits: the weights of Linears, convolutions and token embeddings, called or not, and bare
// parameters that a product reads, as fused experts are.
Matrices find_matrices(const Workload& workload, ComponentId component);

// False for a tensor that is quantised, which may keep its float type's name but not that type's size.
bool is_plain_float(const Tensor& tensor);

}  // namespace offsim
