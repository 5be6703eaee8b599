#include "offsim/replay/calibration/line_fit.hpp"

#include <Eigen/Core>
#include <Eigen/LU>
#include <algorithm>

#include "offsim/replay/calibration/samples.hpp"

namespace offsim {
namespace {

using Eigen::ArrayXd;
using Eigen::MatrixX2d;
using Eigen::Vector2d;

constexpr double kClockTick = 1e-9;
constexpr int kIterations = 50;
// Tukey's cut-off of 4.685 standard deviations, each 1.4826 median absolute residuals.
constexpr double kCutOffInMedians = 4.685 * 1.4826;
// A line is only roughly true of hardware, so nothing this close counts as an outlier.
constexpr double kSmallestCutOff = 0.1;

double median_of_array(const ArrayXd& values) { return median({values.begin(), values.end()}); }

// Non-negative weighted least squares of design * x = 1. With two unknowns, the answer is the free
// solution or the better of those that use one column.
Vector2d solve(const MatrixX2d& design, const ArrayXd& weights) {
  const Eigen::Matrix2d normal = design.transpose() * weights.matrix().asDiagonal() * design;
  const Vector2d right = design.transpose() * weights.matrix();
  if (normal.determinant() > 1e-9 * normal(0, 0) * normal(1, 1)) {
    Vector2d both = normal.inverse() * right;
    if (both.minCoeff() >= 0) return both;
  }
  const auto alone = [&](int column) {
    return right(column) > 0 ? right(column) / normal(column, column) : 0;
  };
  return alone(0) * right(0) > alone(1) * right(1) ? Vector2d(alone(0), 0) : Vector2d(0, alone(1));
}

// Of two samples, the line through both, or the nearest one that is not negative.
Vector2d through(const MatrixX2d& design, Eigen::Index one, Eigen::Index other) {
  MatrixX2d pair(2, 2);
  pair << design.row(one), design.row(other);
  return solve(pair, ArrayXd::Ones(2));
}

ArrayXd measured_over_fitted(const MatrixX2d& design, const Vector2d& line) {
  return (design * line).array().max(1e-12).inverse();
}

// Outliers cannot move this start. Each sample's say is capped, and unlike a median, the sum still
// hears the few samples that set the cost.
Vector2d best_line_through_two(const MatrixX2d& design) {
  const auto loss = [&](const Vector2d& line) {
    return measured_over_fitted(design, line).log().abs().min(3 * kSmallestCutOff).sum();
  };
  Vector2d best = through(design, 0, 0);
  for (Eigen::Index one = 0; one < design.rows(); ++one) {
    for (Eigen::Index other = 0; other < one; ++other) {
      if (const Vector2d line = through(design, one, other); loss(line) < loss(best)) best = line;
    }
  }
  return best;
}

// `seconds` is one term of the line, and `shares` its part in each sample's fitted time.
Figure with_range(double seconds, const ArrayXd& shares, const ArrayXd& ratios, const std::string& source) {
  std::vector<double> dominated;
  for (Eigen::Index index = 0; index < ratios.size(); ++index) {
    if (shares(index) >= std::min(0.5, shares.maxCoeff())) dominated.push_back(ratios(index));
  }
  return {seconds, seconds * std::max(quantile(dominated, 1 - kTailShare), 1.0),
          seconds * std::min(quantile(dominated, kTailShare), 1.0), Basis::Measured, source};
}

}  // namespace

LineFit fit_line(const std::vector<Sample>& samples, Terms terms, const std::string& source) {
  MatrixX2d design(samples.size(), 2);
  for (Eigen::Index row = 0; row < design.rows(); ++row) {
    design.row(row) << (terms == Terms::CostAndRate ? 1 : 0), samples[row].amount;
    design.row(row) /= std::max(samples[row].seconds, kClockTick);
  }
  Vector2d line = best_line_through_two(design);
  ArrayXd weights;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const ArrayXd errors = measured_over_fitted(design, line).log().abs();
    const double cut_off = std::max(kCutOffInMedians * median_of_array(errors), kSmallestCutOff);
    weights = (1 - (errors / cut_off).square()).max(0).square();
    line = solve(design, weights);
  }

  const ArrayXd ratios = measured_over_fitted(design, line);
  const ArrayXd cost_shares = design.col(0).array() * line(0) * ratios;
  LineFit fit{.cost = with_range(line(0), cost_shares, ratios, source),
              .rate = with_range(line(1), 1 - cost_shares, ratios, source),
              .median_residual = median_of_array((ratios - 1).abs()),
              .worst_residual = (ratios - 1).abs().maxCoeff(),
              .outliers = static_cast<int>((weights == 0).count())};
  for (double* each : {&fit.rate.value, &fit.rate.slow, &fit.rate.fast}) *each = *each > 0 ? 1 / *each : 0;
  return fit;
}

}  // namespace offsim
