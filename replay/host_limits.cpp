#include "offsim/replay/host_limits.hpp"

#ifdef __linux__
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/workloads/machines/host_class.hpp"

namespace offsim {
namespace {

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* stat_prefix;  // of the figures that include the groups below
};
constexpr CgroupFiles kCgroupV1{"sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
                                "total_"};
constexpr CgroupFiles kCgroupV2{"sys/fs/cgroup", "memory.max", "memory.current", ""};

// The number after `key` in a file of "key number" lines; with no key, the file's first word.
std::optional<std::int64_t> system_figure(const std::filesystem::path& path, std::string_view key = "") {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) {
  }
  std::int64_t figure = 0;
  if (file >> figure) return figure;
  return std::nullopt;
}

void apply_limit(HostRam& ram, const std::filesystem::path& group, const CgroupFiles& files) {
  const std::optional<std::int64_t> limit = system_figure(group / files.limit);
  if (!limit) return;
  std::int64_t used = system_figure(group / files.usage).value_or(0);
  // The usage includes cached files, which the system drops when it needs the room.
  for (const char* cache : {"active_file", "inactive_file"})
    used -= system_figure(group / "memory.stat", std::string(files.stat_prefix) + cache).value_or(0);
  ram.is_container_limit |= Bytes(*limit) < ram.total;
  ram.total = std::min(ram.total, Bytes(*limit));
  ram.available = std::min(ram.available, Bytes(*limit - std::clamp<std::int64_t>(used, 0, *limit)));
}

}  // namespace

std::optional<HostRam> host_ram(const std::filesystem::path& root) {
  const auto total = system_figure(root / "proc/meminfo", "MemTotal:");
  const auto available = system_figure(root / "proc/meminfo", "MemAvailable:");
  if (!total || !available) return std::nullopt;
  HostRam ram{kKiB * *total, kKiB * *available};
  std::string kernel;
  std::ifstream(root / "proc/sys/kernel/osrelease") >> kernel;
  ram.is_under_windows = lowercase(kernel).find("microsoft") != std::string::npos;
  std::string page_modes;
  std::getline(std::ifstream(root / "sys/kernel/mm/transparent_hugepage/enabled"), page_modes);
  ram.has_huge_pages = page_modes.find("[always]") != std::string::npos;

  std::ifstream groups(root / "proc/self/cgroup");
  std::string number, controllers, path;
  while (std::getline(groups, number, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    if (!controllers.empty() && std::ranges::count(split(controllers, ','), "memory") == 0) continue;
    const CgroupFiles& files = controllers.empty() ? kCgroupV2 : kCgroupV1;
    // A container may have its own group mounted at the top, and then the rest of the path is absent.
    std::filesystem::path group = root / files.mount;
    apply_limit(ram, group, files);
    for (const auto& part : std::filesystem::path(path).relative_path())
      apply_limit(ram, group /= part, files);
  }
  return ram;
}

void use_host_ram(Machine& machine, const HostRam& ram) {
  constexpr double kPinnableShareOnWindows = 0.5;
  if (ram.has_huge_pages && !ram.is_under_windows) use_huge_pages(machine);
  machine.ram = ram.total;
  machine.ram_is_assumed = false;
  if (ram.is_container_limit) machine.system_ram = Bytes(0);  // the system lives outside the container
  if (ram.is_under_windows)
    machine.pinnable_share = std::min(machine.pinnable_share, kPinnableShareOnWindows);
}

void require_ram(Bytes needed, std::string_view remedy) {
  const std::optional<HostRam> ram = host_ram();
  if (ram && needed > ram->available) {
    throw InputError(fmt::format("the replay needs {} of RAM and this computer has {} free; {}",
                                 format_bytes(needed), format_bytes(ram->available), remedy));
  }
}

bool is_in_ram([[maybe_unused]] const std::filesystem::path& folder) {
#ifdef __linux__
  struct statfs system {};
  return statfs(folder.c_str(), &system) == 0 &&
         (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC);
#else
  return false;
#endif
}

}  // namespace offsim
