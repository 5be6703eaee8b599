#pragma once

#include <algorithm>
#include <cmath>

// The driver copies one piece of pageable memory into its own pinned buffer while it sends the last. So the
// slower of the two sets the pace, and where they are alike, each holds the other up. Adding their times in
// quadrature follows reported pairs of pageable and pinned rates, in GB/s: 5.5 and 6.8, and 20.7 and 27.2
// (the slopes of DisTorch in tools/accuracy/published.toml), and 5 to 6 and 11 to 12 on older servers
// (github.com/rapidsai/dask-cuda/pull/98). All values are bytes a second.
namespace offsim {

inline double pageable_rate(double staging, double link) { return 1 / std::hypot(1 / staging, 1 / link); }

// The same host's pageable rate on another link.
inline double pageable_rate_on(double link, double pageable, double old_link) {
  const double staging_squared = std::max(0.0, 1 / (pageable * pageable) - 1 / (old_link * old_link));
  return 1 / std::sqrt(staging_squared + 1 / (link * link));
}

}  // namespace offsim
