#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "offsim/core/error.hpp"
#include "offsim/core/json.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/language/cpu_figures.hpp"
#include "offsim/workloads/machine.hpp"
#include "offsim/workloads/machines/cards.hpp"
#include "offsim/workloads/machines/host_class.hpp"
#include "offsim/workloads/machines/ram_rate.hpp"

namespace offsim {
namespace {

constexpr std::string_view kFormat = "offsim-machine";
constexpr int kVersion = 1;

const std::vector<std::string>& basis_names() {
  static const std::vector<std::string> names{"assumed", "published", "measured", "given"};
  return names;
}

Bytes read_bytes(const JsonValue& json) {
  return json.is_text() ? parse_bytes(json.text(), json.place()) : Bytes(json.integer());
}

double read_amount(const JsonValue& json, std::string_view key) {
  if (!json.is_text()) return json.number();
  if (key.ends_with("bytes_per_s")) return parse_byte_rate(json.text(), json.place());
  if (key.ends_with("_s") && !key.ends_with("per_s"))
    return to_seconds(parse_duration(json.text(), json.place()));
  return parse_number(json.text(), json.place());
}

Figure read_figure(const JsonValue& json, std::string_view key) {
  if (key == "ram_bytes_per_s" && json.is_text()) return parse_ram_rate(json.text(), json.place());
  if (!json.is_object()) return exact(read_amount(json, key), Basis::Given, "");
  json.allow_keys({"value", "slow", "fast", "basis", "source"});
  Figure figure = exact(read_amount(json["value"], key), Basis::Given, "");
  if (const auto slow = json.find("slow")) figure.slow = read_amount(*slow, key);
  if (const auto fast = json.find("fast")) figure.fast = read_amount(*fast, key);
  if (const auto basis = json.find("basis")) figure.basis = static_cast<Basis>(basis->choice(basis_names()));
  if (const auto source = json.find("source")) figure.source = source->text();
  if (figure.value < std::min(figure.slow, figure.fast) ||
      figure.value > std::max(figure.slow, figure.fast)) {
    throw json.error("has a value that is not between slow and fast");
  }
  return figure;
}

Machine read_base(const JsonValue& json) {
  const std::string& name = json.text();
  try {
    return preset(name);
  } catch (const InputError& error) {
    throw InputError(json.place() + ": " + error.what());
  }
}

// Null or `unlimited` lifts the limit of a base.
bool read_limit(const JsonValue& root, std::string_view key, std::optional<Bytes>& limit) {
  if (std::ranges::none_of(root.keys(), [&](const std::string& own) { return lowercase(own) == key; }))
    return false;
  limit.reset();
  const auto value = root.find(key);
  if (value && !(value->is_text() && lowercase(value->text()) == "unlimited")) limit = read_bytes(*value);
  return true;
}

// A file that names no GPU, and has no base, may be called after one.
void read_gpu(const JsonValue& root, Machine& machine) {
  const auto gpu = root.find("gpu");
  const Card* card = nullptr;
  if (gpu) {
    machine.gpu = gpu->text();
    card = find_card(machine.gpu);
  } else if (machine.gpu.empty()) {
    card = find_card(machine.name, machine.device_memory);
  }
  if (card != nullptr) {
    machine.gpu = card->name;
    machine.compute_capability = card->family.compute_capability;
  }
  if (const auto value = root.find("compute_capability")) {
    if (value->number() > 20) throw value->error("is too high; write it as NVIDIA does, such as 8.6");
    machine.compute_capability = static_cast<int>(std::lround(10 * value->number()));
  }
}

// What a file without a base may leave out, so that it still costs something.
Machine without_base(const JsonValue& root) {
  Machine machine;
  if (const auto caching = root.find("caching_allocators"); caching && caching->boolean()) {
    set_host(machine, HostClass::Server);  // PyTorch runs there
    set_ggml_figures(machine);
    return machine;
  }
  const Machine ideal = preset("ideal");
  for (const auto rate : {&Machine::ram_rate, &Machine::core_read_rate, &Machine::core_flop_rate}) {
    machine.*rate = exact((ideal.*rate).value, Basis::Assumed, "as on the ideal machine");
  }
  return machine;
}

// A native runtime takes no more than PyTorch does.
void read_native_share(const JsonValue& root, const std::string& key, Bytes with_pytorch, Bytes& native) {
  if (const auto value = root.find("native_" + key)) {
    native = read_bytes(*value);
  } else if (root.find(key)) {
    native = native > Bytes(0) ? std::min(native, with_pytorch) : with_pytorch;
  }
}

void read_cpu_and_native(const JsonValue& root, Machine& machine) {
  if (const auto value = root.find("cpu_cores")) {
    machine.cpu_cores = value->integer(0, kMostCpuCores);
    machine.cores_are_assumed = false;
  }
  if (const auto value = root.find("cpu_cores_are_assumed")) machine.cores_are_assumed = value->boolean();
  if (root.find("ram_bytes_per_s") && !root.find("cpu_cores")) assume_enough_cores(machine);
  read_native_share(root, "context_bytes", machine.context, machine.native_context);
  read_native_share(root, "process_ram_bytes", machine.process_ram, machine.native_process_ram);
}

Json optional_bytes(const std::optional<Bytes>& bytes) { return bytes ? Json(bytes->count()) : Json(); }

}  // namespace

Machine parse_machine(std::string_view json, std::string_view origin) {
  const JsonFile file(json, origin);
  file.expect_format(kFormat, kVersion);
  const JsonValue root = file.root();
  std::vector<std::string> keys{"format",
                                "version",
                                "base",
                                "host",
                                "name",
                                "description",
                                "gpu",
                                "compute_capability",
                                "ram_bytes",
                                "ram_is_assumed",
                                "pinned_limit_bytes",
                                "pinnable_share",
                                "system_ram_bytes",
                                "process_ram_bytes",
                                "heap_block_limit_bytes",
                                "page_cache",
                                "context_bytes",
                                "workspace_bytes",
                                "device_memory_bytes",
                                "launch_queue",
                                "norm_rows",
                                "copy_engines",
                                "cpu_cores",
                                "cpu_cores_are_assumed",
                                "native_context_bytes",
                                "native_process_ram_bytes",
                                "caching_allocators"};
  for (const NamedFigure& named : named_figures()) keys.emplace_back(named.key);
  root.allow_keys(keys);

  // Without a base, a figure left out would silently cost nothing.
  const auto base = root.find("base");
  Machine machine = base ? read_base(*base) : without_base(root);
  if (const auto host = root.find("host"))
    move_to_host(machine, parse_host_class(host->text(), host->place()));
  for (const NamedFigure& named : named_figures()) {
    if ((!base && named.required) || root.find(named.key))
      machine.*named.member = read_figure(root[named.key], named.key);
  }
  machine.name = root.find("name") ? root["name"].text() : std::string(origin);
  if (const auto value = root.find("description")) machine.description = value->text();
  read_limit(root, "device_memory_bytes", machine.device_memory);
  read_gpu(root, machine);
  if (read_limit(root, "ram_bytes", machine.ram)) machine.ram_is_assumed = false;
  if (const auto value = root.find("ram_is_assumed")) machine.ram_is_assumed = value->boolean();
  if (const auto value = root.find("pinned_limit_bytes")) machine.pinned_limit = read_bytes(*value);
  if (const auto value = root.find("pinnable_share")) {
    machine.pinnable_share = value->number();
    if (machine.pinnable_share > 1) throw value->error("is above 1; write a share of the RAM, such as 0.5");
  }
  if (const auto value = root.find("system_ram_bytes")) machine.system_ram = read_bytes(*value);
  if (const auto value = root.find("process_ram_bytes")) machine.process_ram = read_bytes(*value);
  if (const auto value = root.find("heap_block_limit_bytes")) machine.heap_block_limit = read_bytes(*value);
  if (const auto value = root.find("page_cache")) {
    machine.page_cache = parse_page_cache(value->text(), value->place());
  }
  if (const auto value = root.find("context_bytes")) machine.context = read_bytes(*value);
  if (const auto value = root.find("workspace_bytes")) machine.workspace = read_bytes(*value);
  if (const auto value = root.find("caching_allocators")) machine.caching_allocators = value->boolean();
  if (const auto value = root.find("launch_queue")) machine.launch_queue = value->integer(0, 1 << 30);
  if (const auto value = root.find("norm_rows")) machine.norm_rows = value->integer(0, 1 << 30);
  if (const auto value = root.find("copy_engines")) machine.copy_engines = value->integer(1, 2);
  read_cpu_and_native(root, machine);
  return machine;
}

std::string machine_to_json(const Machine& machine) {
  Json json{{"format", kFormat},
            {"version", kVersion},
            {"name", machine.name},
            {"description", machine.description},
            {"gpu", machine.gpu},
            {"compute_capability", machine.compute_capability / 10.0},
            {"device_memory_bytes", optional_bytes(machine.device_memory)},
            {"ram_bytes", optional_bytes(machine.ram)},
            {"ram_is_assumed", machine.ram_is_assumed},
            {"pinned_limit_bytes", optional_bytes(machine.pinned_limit)},
            {"pinnable_share", machine.pinnable_share},
            {"system_ram_bytes", machine.system_ram.count()},
            {"process_ram_bytes", machine.process_ram.count()},
            {"heap_block_limit_bytes", machine.heap_block_limit.count()},
            {"page_cache", name_of(machine.page_cache)},
            {"context_bytes", machine.context.count()},
            {"workspace_bytes", machine.workspace.count()},
            {"caching_allocators", machine.caching_allocators},
            {"launch_queue", machine.launch_queue},
            {"norm_rows", machine.norm_rows},
            {"copy_engines", machine.copy_engines},
            {"cpu_cores", machine.cpu_cores},
            {"cpu_cores_are_assumed", machine.cores_are_assumed},
            {"native_context_bytes", machine.native_context.count()},
            {"native_process_ram_bytes", machine.native_process_ram.count()}};
  for (const NamedFigure& named : named_figures()) {
    const Figure& figure = machine.*named.member;
    json[std::string(named.key)] = {{"value", figure.value},
                                    {"slow", figure.slow},
                                    {"fast", figure.fast},
                                    {"basis", basis_names()[static_cast<std::size_t>(figure.basis)]},
                                    {"source", figure.source}};
  }
  return dump_json(json) + "\n";
}

}  // namespace offsim
