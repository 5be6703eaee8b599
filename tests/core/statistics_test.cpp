#include "offsim/core/statistics.hpp"

#include "support/catch.hpp"

using namespace offsim;

TEST_CASE("a quantile lies between its neighbours") {
  CHECK(median({7}) == 7);
  CHECK(median({4, 1, 3, 2}) == 2.5);
  CHECK(quantile({10, 30, 20}, 0.25) == 15);
  CHECK(quantile({10, 30, 20}, 1) == 30);
}

TEST_CASE("the frontier has the points that no other beats, and one of two equals") {
  const std::vector<std::optional<std::pair<double, double>>> points{
      {{3, 1}}, {{1, 5}}, {{1, 4}}, std::nullopt, {{2, 4}}, {{3, 1}}, {{2, 2}}};
  CHECK(on_frontier(points) == std::vector<bool>{true, false, true, false, false, false, true});
}
