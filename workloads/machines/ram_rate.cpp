#include "offsim/workloads/machines/ram_rate.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/cpu_figures.hpp"

namespace offsim {
namespace {

constexpr int kRamChannelBits = 64;
constexpr int kUsualRamChannels = 2;
constexpr int kMostRamChannels = 64;

struct RamGeneration {
  std::string_view name;
  int slowest, fastest;  // million transfers a second, overclocked kits included
};
// A name comes before those that it starts with.
constexpr RamGeneration kRamGenerations[] = {
    {"lpddr5x", 4800, 12800}, {"lpddr5", 3200, 12800}, {"lpddr4x", 1600, 4800}, {"lpddr4", 1600, 4800},
    {"lpddr3", 800, 2400},    {"ddr5", 3200, 12800},   {"ddr4", 1600, 5600},    {"ddr3", 800, 3200}};

// Takes words and numbers off the front of a text, with whatever separates them.
class ModulesReader {
 public:
  explicit ModulesReader(std::string_view text) : rest_(text) { skip_separators(); }

  [[nodiscard]] bool at_end() const { return rest_.empty(); }
  bool take(std::initializer_list<std::string_view> words) {
    const auto* word = std::ranges::find_if(words, [&](auto each) { return rest_.starts_with(each); });
    if (word == words.end()) return false;
    rest_.remove_prefix(word->size());
    skip_separators();
    return true;
  }
  std::optional<int> take_number() {
    int number = 0;
    const auto [end, failure] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (failure != std::errc()) return std::nullopt;
    rest_.remove_prefix(end - rest_.data());
    skip_separators();
    return number;
  }

 private:
  void skip_separators() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" -_,@"), rest_.size())); }

  std::string_view rest_;
};

// `x2`, `dual channel`, `8ch` or `256-bit`.
std::optional<double> read_ram_channels(ModulesReader& reader) {
  if (reader.at_end()) return kUsualRamChannels;
  const bool is_multiple = reader.take({"x", "×", "*"});
  std::optional<int> count = reader.take_number();
  if (count && reader.take({"bits", "bit"})) return static_cast<double>(*count) / kRamChannelBits;
  const bool is_number = count.has_value();
  for (const auto& [word, channels] : {std::pair{"single", 1}, {"dual", 2}, {"triple", 3}, {"quad", 4}}) {
    if (!count && reader.take({word})) count = channels;
  }
  const bool says_channels = reader.take({"channels", "channel", "ch"});
  if (!count || (is_number && !is_multiple && !says_channels)) return std::nullopt;
  return *count;
}

}  // namespace

Figure parse_ram_rate(std::string_view text, std::string_view what) {
  const auto error = [&](std::string_view advice) {
    return InputError(fmt::format("{} is {}; {}", what, quote(text), advice));
  };
  constexpr std::string_view kForms =
      "write the modules and channels, as in ddr5-6000x2, or a sustained rate such as 60GB/s";
  const std::string typed = lowercase(trim(text));
  ModulesReader reader(typed);
  const auto* generation = std::ranges::find_if(
      kRamGenerations, [&](const RamGeneration& each) { return reader.take({each.name}); });
  if (generation == std::end(kRamGenerations)) {
    if (typed.find("ddr") != std::string::npos || typed.find_first_of("0123456789.") != 0)
      throw error(kForms);
    return exact(parse_byte_rate(text, what), Basis::Given, std::string(what));
  }
  const std::optional<int> speed = reader.take_number();
  reader.take({"mt/s", "mts", "mhz"});
  const std::optional<double> channels = read_ram_channels(reader);
  if (!speed || !channels || !reader.at_end()) throw error(kForms);
  if (*speed < generation->slowest || *speed > generation->fastest) {
    throw error(fmt::format("{} makes {} to {} million transfers a second", generation->name,
                            generation->slowest, generation->fastest));
  }
  if (*channels <= 0 || *channels > kMostRamChannels)
    throw error(fmt::format("give 1 to {} channels; a desktop has 2", kMostRamChannels));
  Figure rate = sustained_ram_rate(*speed * 1e6 * *channels * kRamChannelBits / 8, *channels);
  rate.basis = Basis::Published;
  rate.source = fmt::format("{}-{}x{}", generation->name, *speed, *channels);
  return rate;
}

void set_ram_rate(Machine& machine, const Figure& rate) {
  machine.ram_rate = rate;
  Figure& ram = machine.ram_rate;
  if (machine.name == "ideal") ram.slow = ram.fast = ram.value;
  // The cores sustain less than a copy engine can, so only the fast end bounds an upload.
  for (Figure* upload : {&machine.pinned_upload_rate, &machine.pageable_upload_rate}) {
    for (const auto end : {&Figure::value, &Figure::slow, &Figure::fast})
      upload->*end = std::min(upload->*end, ram.fast);
  }
  assume_enough_cores(machine);
}

void assume_enough_cores(Machine& machine) {
  if (!machine.cores_are_assumed || machine.core_read_rate.value == 0) return;
  const double enough = std::ceil(machine.ram_rate.value / machine.core_read_rate.value);
  machine.cpu_cores = std::max(machine.cpu_cores, static_cast<int>(std::min<double>(enough, kMostCpuCores)));
}

std::string describe_cpu(const Machine& machine) {
  const Figure& rate = machine.ram_rate;
  const bool is_assumed = rate.basis == Basis::Assumed;
  std::string text = fmt::format("The CPU reads RAM at {}{:.4g} GB/s",
                                 is_assumed                      ? "an assumed "
                                 : rate.basis == Basis::Measured ? "a measured "
                                                                 : "",
                                 rate.value / 1e9);
  if (rate.basis == Basis::Published && !rate.source.empty()) text += fmt::format(" ({})", rate.source);
  if (machine.cpu_cores > 0) {
    text += fmt::format(", with {}{} core{}", machine.cores_are_assumed ? "an assumed " : "",
                        machine.cpu_cores, machine.cpu_cores == 1 ? "" : "s");
  }
  if (is_assumed) return text + "; --ram-rate and --cpu-cores set them.";
  return text + (machine.cores_are_assumed ? "; --cpu-cores sets them." : ".");
}

}  // namespace offsim
