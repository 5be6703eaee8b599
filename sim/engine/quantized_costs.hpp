#pragma once

#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/workload.hpp"

namespace offsim {

// The Python time that quantised weights add: they are tensor subclasses, or sit behind a hook that casts
// them.
class QuantizedCosts {
 public:
  QuantizedCosts(const Workload& workload, const Machine& machine);

  [[nodiscard]] Nanoseconds of_launch(KernelId kernel) const {
    return kernel.index < std::ssize(kernels_) ? kernels_[kernel] : Nanoseconds();  // or a program's own
  }
  [[nodiscard]] Nanoseconds of_move(TensorId tensor) const { return tensors_[tensor]; }

 private:
  Table<KernelId, Nanoseconds> kernels_;
  Table<TensorId, Nanoseconds> tensors_;
};

}  // namespace offsim
