#include "offsim/replay/calibration/probes.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <filesystem>

#include "offsim/core/error.hpp"
#include "offsim/core/temporary.hpp"
#include "offsim/replay/calibration/samples.hpp"

namespace offsim {
namespace {

constexpr int kRepeats = 5;
constexpr std::int64_t kMostCopiesInBatch = 64;
constexpr Bytes kPage = kKiB * 4;
constexpr double kDiskSeconds = 4;  // a slow disk gets fewer samples
constexpr StreamId kUploads{1};
constexpr StreamId kDownloads{2};

// Each size in turn, `repeats` times over, so that a passing disturbance does not hit one size only.
std::vector<Bytes> sizes(Bytes largest, int count, int factor, int repeats = kRepeats) {
  std::vector<Bytes> all;
  for (int repeat = 0; repeat < repeats; ++repeat) {
    std::int64_t size = largest.count();
    for (int step = 0; step < count && size > 0; ++step, size /= factor) all.emplace_back(size);
  }
  return all;
}

void check_disk(bool succeeded, const std::filesystem::path& folder) {
  if (succeeded) return;
  throw Unavailable(fmt::format("{}: {}", folder.string(), std::strerror(errno)));
}

}  // namespace

SamplePair time_allocation(Backend& backend, Memory memory, Bytes largest) {
  SamplePair samples;
  backend.trim();
  for (const Bytes bytes : memory == Memory::Device ? sizes(largest, 8, 2) : sizes(largest, 3, 2, 3)) {
    std::byte* block = nullptr;
    const auto take = [&] {
      block = backend.allocate(memory, bytes);
      if (memory != Memory::Pageable) return;
      for (Bytes offset; offset < bytes; offset += kPage) block[offset.count()] = std::byte{1};
    };
    const auto give_back = [&] {
      backend.release(memory, block, bytes);
      backend.trim();
    };
    samples.first.push_back({bytes.real(), seconds_taken(take)});
    samples.second.push_back({bytes.real(), seconds_taken(give_back)});
  }
  return samples;
}

SamplePair time_disk(const std::filesystem::path& folder, Bytes largest) {
  const NamelessFile file(folder);
  const int descriptor = file.descriptor();
  check_disk(descriptor >= 0, folder);

  // Words that differ, which a file system cannot drop as it may zeros.
  std::vector<std::uint64_t> words(largest.count() / sizeof(std::uint64_t) + 1);
  std::ranges::generate(words, [state = std::uint64_t{1}]() mutable { return state *= 0xD1342543DE82EF95; });
  SamplePair samples;
  double spent = 0;
  for (const Bytes bytes : sizes(largest, 2, 2, 3)) {
    const auto write = [&] {
      errno = ENOSPC;  // a short write sets none
      check_disk(pwrite(descriptor, words.data(), bytes.count(), 0) == bytes.count(), folder);
      check_disk(fdatasync(descriptor) == 0, folder);
    };
    const auto read = [&] {
      check_disk(pread(descriptor, words.data(), bytes.count(), 0) == bytes.count(), folder);
    };
    check_disk(ftruncate(descriptor, 0) == 0, folder);
    samples.first.push_back({bytes.real(), seconds_taken(write)});
    errno = posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    check_disk(errno == 0, folder);
    samples.second.push_back({bytes.real(), seconds_taken(read)});
    spent += samples.first.back().seconds + samples.second.back().seconds;
    if (spent > kDiskSeconds) break;
  }
  return samples;
}

LinkProbe::LinkProbe(Backend& backend, Bytes largest)
    : backend_(backend),
      largest_(largest),
      size_(block_for(largest)),
      device_(take(Memory::Device)),
      pinned_(take(Memory::Pinned)),
      pageable_(take(Memory::Pageable)) {
  std::fill_n(pageable_.get(), size_.count(), std::byte{0x3C});
  backend_.host_copy(pinned_.get(), pageable_.get(), size_);
}

std::vector<Sample> LinkProbe::time_copies(Direction direction, Memory host) {
  const bool pinned = host == Memory::Pinned;
  std::vector<Sample> samples;
  for (const Bytes bytes : pinned ? sizes(largest_, 9, 4) : sizes(largest_, 4, 2, 3)) {
    backend_.begin_run(2);
    const std::int64_t count = std::min(largest_.count() / bytes.count(), kMostCopiesInBatch);
    // The batch queues up behind a long copy, so that the host's calls are not what is timed.
    if (pinned) copy(direction, host, largest_, kUploads);
    const DeviceEvent start = stamp(kUploads);
    for (std::int64_t index = 0; index < count; ++index) copy(direction, host, bytes, kUploads);
    const DeviceEvent end = stamp(kUploads);
    backend_.host_wait(kUploads);
    samples.push_back({bytes.real(), to_seconds(backend_.elapsed(start, end)) / static_cast<double>(count)});
  }
  return samples;
}

std::vector<Sample> LinkProbe::time_host_copies() {
  std::vector<Sample> samples;
  for (const Bytes bytes : sizes(largest_, 4, 2)) {
    const std::int64_t offset = next_offset(bytes);
    const auto copy = [&] { backend_.host_copy(pinned_.get() + offset, pageable_.get() + offset, bytes); };
    samples.push_back({bytes.real(), seconds_taken(copy)});
  }
  return samples;
}

double LinkProbe::both_directions_ratio() {
  backend_.begin_run(3);
  const auto time = [&](bool upload, bool download) {
    return seconds_taken([&] {
      if (upload) copy(Direction::Upload, Memory::Pinned, largest_, kUploads);
      if (download) copy(Direction::Download, Memory::Pinned, largest_, kDownloads);
      backend_.host_wait(kUploads);
      backend_.host_wait(kDownloads);
    });
  };
  std::vector<double> ratios(kRepeats);
  for (double& ratio : ratios) ratio = time(true, true) / (time(true, false) + time(false, true));
  return quantile(ratios, 0.5);
}

double LinkProbe::kernel_slowdown(std::span<const KernelId> kernels) {
  const auto time = [&](std::int64_t uploads) {
    backend_.begin_run(2);
    for (std::int64_t index = 0; index < uploads; ++index) {
      copy(Direction::Upload, Memory::Pinned, largest_, kUploads);
    }
    const DeviceEvent start = stamp(kComputeStream);
    for (const KernelId kernel : kernels) backend_.launch(kernel, {});
    const DeviceEvent end = stamp(kComputeStream);
    backend_.host_wait(kComputeStream);
    backend_.host_wait(kUploads);
    return to_seconds(backend_.elapsed(start, end));
  };
  backend_.begin_run(2);
  const double upload_seconds = seconds_taken([&] {
    copy(Direction::Upload, Memory::Pinned, largest_, kUploads);
    backend_.host_wait(kUploads);
  });
  // Just enough to outlast the kernels: a longer rest would let the clock rise.
  const auto uploads = static_cast<std::int64_t>(1.05 * time(0) / upload_seconds) + 1;
  std::vector<double> ratios(kRepeats);
  for (double& ratio : ratios) {
    const double with_uploads = time(uploads);
    ratio = with_uploads / time(0);
  }
  return quantile(ratios, 0.5);
}

LinkProbe::Block LinkProbe::take(Memory memory) {
  return {backend_.allocate(memory, size_),
          [this, memory](std::byte* block) { backend_.release(memory, block, size_); }};
}

std::int64_t LinkProbe::next_offset(Bytes bytes) {
  if (next_ + bytes > size_) next_ = {};
  next_ += bytes;
  return (next_ - bytes).count();
}

void LinkProbe::copy(Direction direction, Memory host, Bytes bytes, StreamId stream) {
  const bool pinned = host == Memory::Pinned;
  const std::int64_t offset = next_offset(bytes);
  std::byte* to = device_.get() + offset;
  std::byte* from = (pinned ? pinned_ : pageable_).get() + offset;
  if (direction == Direction::Download) std::swap(to, from);
  backend_.copy({direction, to, from, bytes, pinned}, stream);
}

DeviceEvent LinkProbe::stamp(StreamId stream) {
  const DeviceEvent event = backend_.create_event(true);
  backend_.record(event, stream);
  return event;
}

}  // namespace offsim
