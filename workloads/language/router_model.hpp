#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "offsim/workloads/language/mixture.hpp"

// How a router is drawn. docs/appendix/accuracy.md has the model, its fit and its errors.
namespace offsim {

// Each choice of a token repeats that of the last token, or else is drawn by the shares of the experts that
// the token has not taken yet.
struct RouterModel {
  std::vector<double> shares;
  double repeats = 0;      // the chance of that
  bool is_ranked = false;  // the shares go by rank, and each text ranks the experts in its own way
};

// The figures that are fitted to real traces, for a top-k of 8. Real routers fall into two kinds.
struct RouterFit {
  double balanced_skew = 0;
  double specialised_skew = 0;
  double repeats = 0;
};

// `architecture` is the Decoder's, or empty.
RouterModel realistic_router(std::int32_t experts, std::int32_t top_k, std::string_view architecture);
RouterModel fitted_router(const RouterFit& fit, std::int32_t experts, std::int32_t top_k,
                          std::string_view architecture);

RouterModel router_of(const ExpertLayer& layer);

}  // namespace offsim
