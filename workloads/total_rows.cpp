#include "offsim/workloads/total_rows.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>

#include "offsim/core/text.hpp"

namespace offsim {
namespace {

// What people and spreadsheets call such a row, in the languages in which Excel is most used.
constexpr std::string_view kTotalWords[] = {
    "total",  "totals",  "subtotal",   "subtotals",      "grandtotal",    "sum",    "sums",  "overall",
    "all",    "average", "avg",        "gesamt",         "gesamtsumme",   "summe",  "somme", "totaux",
    "totale", "totaal",  "eindtotaal", "gesamtergebnis", "zwischensumme", "suma",   "soma",  "summa",
    "somma",  "razem",   "insgesamt",  "ergebnis",       "toplam",        "celkem", "Σ",     "∑",
    "итого",  "Итого",   "ИТОГО",      "всего",          "Всего",         "итог",   "Итог",  "合计",
    "总计",   "小计",    "合計",       "総計",           "總計",          "小計",   "합계",  "총계"};

constexpr double kRounding = 0.01;   // of a sum as a person copies it
constexpr double kExactness = 1e-3;  // of a sum that has only its figures to show for it
constexpr std::size_t kFewestRowsOfUnnamedTotal = 3;

bool has_total_word(std::string_view name, std::string_view word_marks) {
  std::string words = lowercase(name);
  std::ranges::replace_if(
      words, [&](char letter) { return word_marks.find(letter) != std::string_view::npos; }, ' ');
  return std::ranges::any_of(
      split(words, ' '), [](const std::string& word) { return std::ranges::count(kTotalWords, word) > 0; });
}

bool is_near(double value, double sum, double share) { return std::abs(value - sum) <= share * sum; }

class RowSums {
 public:
  explicit RowSums(const std::vector<LayerRow>& rows) : rows_(rows) {
    for (const LayerRow& row : rows) {
      bytes_before_.push_back(bytes_before_.back() + row.bytes.real());
      with_weights_ += row.bytes > Bytes(0) ? 1 : 0;
      time_ += row.time.real();
      longest_ = std::max(longest_, row.time);
    }
  }

  [[nodiscard]] bool is_total(std::size_t index) const {
    const LayerRow& row = rows_[index];
    // No module's name has spaces or brackets, but an operator such as `sum` has no weights.
    if (has_total_word(row.name, " :=*()[]<>/#"))
      return row.bytes > Bytes(0) || row.time == longest_ || index + 1 == rows_.size();
    if (has_total_word(row.name, " :=*()[]<>/#._-"))
      return sums_neighbours(index) || sums_all(index, kRounding);
    return with_weights_ > kFewestRowsOfUnnamedTotal && sums_all(index, kExactness) &&
           row.name.find_first_of("0123456789") == std::string::npos;
  }

 private:
  [[nodiscard]] bool sums_all(std::size_t index, double share) const {
    const LayerRow& row = rows_[index];
    return row.bytes > Bytes(0) &&
           is_near(row.bytes.real(), bytes_before_.back() - row.bytes.real(), share) &&
           is_near(row.time.real(), time_ - row.time.real(), share);
  }

  // Whether its bytes are those of two or more rows right above it or right below it.
  [[nodiscard]] bool sums_neighbours(std::size_t index) const {
    const double bytes = rows_[index].bytes.real();
    const auto has_run = [&](double far_end, std::ptrdiff_t near_end) {
      const auto found = std::ranges::lower_bound(bytes_before_, far_end - kRounding * bytes);
      return found != bytes_before_.end() && *found <= far_end + kRounding * bytes &&
             std::abs(found - bytes_before_.begin() - near_end) >= 2;
    };
    const auto at = static_cast<std::ptrdiff_t>(index);
    return bytes > 0 &&
           (has_run(bytes_before_[index] - bytes, at) || has_run(bytes_before_[index + 1] + bytes, at + 1));
  }

  const std::vector<LayerRow>& rows_;
  std::vector<double> bytes_before_{0};
  std::size_t with_weights_ = 0;
  double time_ = 0;
  Nanoseconds longest_;
};

}  // namespace

std::optional<std::size_t> find_total_row(const std::vector<LayerRow>& rows) {
  const RowSums sums(rows);
  for (std::size_t index = 0; index < rows.size(); ++index) {
    if (sums.is_total(index)) return index;
  }
  return std::nullopt;
}

}  // namespace offsim
