#pragma once

#include "fake_gpu.hpp"
#include "offsim/replay/cuda/cuda_backend.hpp"
#include "support/catch.hpp"

namespace offsim::fake {

// The stand-in for one test, after which nothing may be left of it.
struct Installed {
  explicit Installed(const Gpu& gpu) { install(gpu); }
  ~Installed() {
    CHECK(live_resources() == 0);
    install({});
  }
};

inline std::unique_ptr<Backend> open() { return cuda::make_backend({.settle = {}}); }

}  // namespace offsim::fake
