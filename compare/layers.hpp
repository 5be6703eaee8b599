#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// What a Snapshot holds for every layer. A model has thousands, and a sweep asks for them in every row.
namespace offsim::gate {

using ByName = std::map<std::string, double>;

// Figures in order of their names. Copies share them.
class Parts {
 public:
  using Rows = std::vector<std::pair<std::string, double>>;

  Parts() = default;
  Parts(const ByName& figures)
      : rows_(figures.empty() ? nullptr : std::make_shared<const Rows>(figures.begin(), figures.end())) {}

  [[nodiscard]] const Rows& rows() const {
    static const Rows none;
    return rows_ ? *rows_ : none;
  }

 private:
  std::shared_ptr<const Rows> rows_;
};

// The layers that were called, with each name stored once.
class CallOrder {
 public:
  CallOrder() = default;
  CallOrder(CallOrder&&) = default;  // a copy would point at the names of the original
  CallOrder& operator=(CallOrder&&) = default;

  void add(const std::string& layer) { calls_.emplace_back(*names_.insert(layer).first); }
  [[nodiscard]] const std::vector<std::string_view>& calls() const { return calls_; }

 private:
  std::set<std::string> names_;
  std::vector<std::string_view> calls_;
};

}  // namespace offsim::gate
