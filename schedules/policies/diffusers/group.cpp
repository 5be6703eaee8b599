#include "offsim/schedules/policies/diffusers/group.hpp"

#include <algorithm>
#include <array>
#include <numeric>
#include <unordered_set>

#include "offsim/core/error.hpp"

namespace offsim::diffusers {
namespace {

// safetensors lays a file out by type, in this order, and then by key.
constexpr std::array<std::string_view, 16> kFileTypeOrder{
    "uint64",  "int64",  "float64", "complex64",     "float32",     "uint32", "int32", "bfloat16",
    "float16", "uint16", "int16",   "float8_e4m3fn", "float8_e5m2", "int8",   "uint8", "bool"};

// Keys are tensor_0, tensor_1, ..., compared as text.
std::pair<std::ptrdiff_t, std::string> file_position(const Tensor& tensor, std::size_t key) {
  return {std::find(kFileTypeOrder.begin(), kFileTypeOrder.end(), tensor.dtype) - kFileTypeOrder.begin(),
          std::to_string(key)};
}

}  // namespace

Group::Group(Context& context, GroupLayout layout)
    : onload_leader(layout.onload_leader),
      offload_leader(layout.offload_leader),
      non_blocking(layout.non_blocking || layout.stream.valid()),
      context_(context),
      builder_(context.builder),
      members_(std::move(layout.members)),
      loose_(std::move(layout.loose)),
      stream_(layout.stream) {
  std::unordered_set<const TensorObject*> seen;
  for (const Entry& entry : current_entries()) {
    if (!first_parameter_ && context_.weights.is_parameter(entry.variable)) first_parameter_ = entry.variable;
    const bool kept = stream_.valid() || context_.config.disk;
    if (kept && seen.insert(entry.variable.get()).second) entries_.push_back(entry);
  }

  if (context_.config.disk) {
    const auto position = [&](std::size_t key) {
      return file_position(builder_.workload().tensors[entries_[key].variable->tensor], key);
    };
    file_order_.resize(entries_.size());
    std::iota(file_order_.begin(), file_order_.end(), 0);
    std::sort(file_order_.begin(), file_order_.end(),
              [&](std::size_t a, std::size_t b) { return position(a) < position(b); });
    return;
  }
  for (Entry& entry : entries_) {
    const Storage& data = entry.variable->data;
    entry.host = context_.config.low_cpu_mem_usage ? data : builder_.pin(data);
  }
}

// For each member its parameters and then its buffers, and last the loose tensors.
std::vector<Group::Entry> Group::current_entries() const {
  std::vector<Entry> entries;
  for (const ModuleId member : members_) {
    for (const Variable& parameter : context_.weights.parameters(member)) entries.push_back({parameter});
    for (const Variable& buffer : context_.weights.buffers(member)) entries.push_back({buffer, true});
  }
  for (const Variable& variable : loose_) entries.push_back({variable});
  return entries;
}

void Group::wait_for_copies() {
  if (stream_.valid()) builder_.emit(op::HostWaitStream{stream_});
}

void Group::load() {
  wait_for_copies();
  if (context_.config.disk) return load_from_disk();
  if (stream_.valid()) return load_on_copy_stream();
  load_on_compute_stream();
}

void Group::load_on_compute_stream() {
  for (const Entry& entry : current_entries()) {
    builder_.work({.tensors = 1});
    entry.variable->data = builder_.upload(entry.variable->data, kComputeStream, !non_blocking);
  }
}

void Group::load_on_copy_stream() {
  std::vector<Storage> pinned;
  pinned.reserve(entries_.size());
  for (const Entry& entry : entries_) pinned.push_back(builder_.pin(entry.host));
  const StreamId mark = context_.config.release.records_copy_stream ? stream_ : kComputeStream;
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    upload_async(entries_[index].variable, pinned[index], mark);
  }
}

void Group::upload_async(const Variable& variable, const Storage& pinned, StreamId mark) {
  builder_.work({.tensors = 1});
  variable->data = builder_.upload(pinned, stream_, !non_blocking);
  if (context_.config.record_stream) builder_.emit(op::RecordStream{variable->data->buffer, mark});
}

void Group::load_from_disk() {
  if (!file_ && !entries_.empty()) {
    throw RejectedOptions("diffusers never writes the file of the group at " +
                          builder_.workload().modules[onload_leader].name +
                          ", whose last block is shared with an earlier group; leave out disk");
  }
  if (stream_.valid()) {
    const std::vector<Storage> read = read_file(Place::Pageable);
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      upload_async(entries_[index].variable, builder_.pin(read[index]), kComputeStream);
    }
    return;
  }
  std::vector<Storage> unused;
  if (context_.config.release.reads_files_twice) unused = read_file(Place::Device);
  const std::vector<Storage> read = read_file(Place::Device);
  if (!unused.empty()) {
    for (const std::size_t index : file_order_) unused[index] = nullptr;
  }
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    builder_.work({.tensors = 1});
    entries_[index].variable->data = read[index];
  }
}

// safetensors.torch.load_file. The result is parallel to entries_.
std::vector<Storage> Group::read_file(Place place) {
  std::vector<Storage> read(entries_.size());
  for (const std::size_t index : file_order_) {
    read[index] = builder_.host_copy(file_, {entries_[index].variable->tensor}, Place::Pageable);
  }
  if (place == Place::Device) {
    for (const std::size_t index : file_order_)
      read[index] = builder_.upload(read[index], kComputeStream, true);
  }
  return read;
}

void Group::unload() {
  const Config& config = context_.config;
  if (!stream_.valid() && !config.disk) return copy_back();

  if (stream_.valid() && !config.record_stream && (!config.disk || config.release.waits_before_disk_unload)) {
    builder_.emit(op::HostWaitStream{kComputeStream});
  }
  if (config.disk && !file_ && !entries_.empty()) write_file();
  for (const Entry& entry : entries_) {
    if (entry.member_buffer && !config.disk)
      continue;  // the library forgets them, so they stay on the device
    builder_.work({.tensors = 1});
    entry.variable->data = entry.host;
  }
}

void Group::copy_back() {
  const bool blocking = context_.config.release.copy_back_always_blocks || !non_blocking;
  for (const ModuleId member : members_) context_.weights.to_host(member, blocking);
  for (const Variable& variable : loose_) {
    builder_.work({.tensors = 1});
    variable->data = builder_.download(variable->data, blocking);
  }
}

void Group::write_file() {
  std::vector<TensorId> tensors;
  tensors.reserve(entries_.size());
  for (const std::size_t index : file_order_) tensors.push_back(entries_[index].variable->tensor);
  file_ = builder_.allocate(tensors, Place::Disk);
  for (const Entry& entry : entries_) {
    // An earlier group may have left a tied tensor uninitialised, and the library saves it as it is.
    const Storage& data = entry.variable->data;
    const Storage source = data ? data : builder_.allocate({entry.variable->tensor}, Place::Pageable);
    builder_.emit(op::HostCopy{source->buffer, file_->buffer});
  }
}

bool Group::first_parameter_is_on_host() const {
  return first_parameter_ && !on_device(first_parameter_->data);
}

void Group::describe(State& state) const {
  state.insert(state.end(), {non_blocking, prefetched});
  for (const Variable& variable : loose_) describe_variable(variable, state);
  for (const Entry& entry : entries_) describe_variable(entry.variable, state);
}

}  // namespace offsim::diffusers
