#include "offsim/replay/calibration/samples.hpp"

#include <algorithm>
#include <cmath>

namespace offsim {

Figure measured_cost(const std::vector<double>& seconds, std::string source) {
  return {quantile(seconds, 0.5), quantile(seconds, 1 - kTailShare), quantile(seconds, kTailShare),
          Basis::Measured, std::move(source)};
}

}  // namespace offsim
