#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "offsim/workloads/quantization/gguf_types.hpp"
#include "offsim/workloads/quantization/matrices.hpp"

// Which type each matrix has in a GGUF file that is named after a mix, such as Q4_K_M.
namespace offsim {

struct GgufMix {
  std::string_view name;
  std::string_view usual_type;
};

std::span<const GgufMix> gguf_mixes();
// In either case, and q4_k for q4_k_m as llama-quantize has it. Null for any other name.
const GgufMix* find_gguf_mix(std::string_view name);

// Whether weights of this Quantization::type come in a GGUF file.
bool is_gguf_weight_type(std::string_view type);

// What llama.cpp's choice depends on besides the matrix.
struct ModelOutline {
  std::int64_t layers = 1;
  std::int64_t queries_per_key = 1;
  std::int64_t experts = 0;
};

ModelOutline outline_of(const Matrices& matrices);

// As llama-quantize chooses, with an importance matrix only for the mixes that need one.
const GgufType& type_in_text_model(const GgufMix& mix, const Matrix& matrix, const ModelOutline& model);

// As ComfyUI-GGUF's converter chooses. Null where the matrix keeps its own type.
const GgufType* type_in_denoiser(const GgufMix& mix, const Matrix& matrix);

// For a layer whose matrices are unknown: the mean over those of a usual transformer block.
double bits_in_usual_block(const GgufMix& mix, std::int64_t layer, std::int64_t layers);

}  // namespace offsim
