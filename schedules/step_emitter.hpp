#pragma once

#include <vector>

#include "offsim/schedules/policy.hpp"

namespace offsim {

// Emits the steps of one pass as PyTorch runs them, and fires the modules' hooks. For std::visit.
class StepEmitter {
 public:
  StepEmitter(Builder& builder, const Weights& weights, const Hooks& hooks)
      : builder_(builder), weights_(weights), hooks_(hooks) {}

  void operator()(const step::Enter& enter) {
    if (hooks_.before_forward) hooks_.before_forward(enter.module);
    builder_.emit(op::Enter{enter.module});
    running_.push_back(enter.module);
  }
  void operator()(const step::Exit& exit) {
    running_.pop_back();
    builder_.emit(op::Exit{exit.module});
    if (hooks_.after_forward) hooks_.after_forward(exit.module);
  }
  void operator()(const step::Run& run, std::span<const Read> state = {}) {
    reads_.assign(state.begin(), state.end());
    for (const TensorId tensor : run.reads) reads_.push_back({tensor, weights_.locate(tensor, running())});
    builder_.launch(run.kernel, reads_);
  }
  void operator()(const step::Allocate& allocate) {
    if (allocate.slot >= std::ssize(slots_)) slots_.resize(allocate.slot + 1);
    builder_.emit(op::Allocate{slots_[allocate.slot] = builder_.activation(allocate.slot, allocate.bytes)});
  }
  void operator()(const step::Free& free) { builder_.emit(op::Free{slots_.at(free.slot)}); }
  void operator()(const step::Sync&) {
    builder_.emit(op::HostWaitStream{.stream = kComputeStream, .by_model = true});
  }

  [[nodiscard]] ModuleId running() const { return running_.back(); }  // none outside all modules

 private:
  Builder& builder_;
  const Weights& weights_;
  const Hooks& hooks_;
  std::vector<ModuleId> running_{ModuleId()};
  std::vector<BufferId> slots_;
  std::vector<Read> reads_;
};

}  // namespace offsim
