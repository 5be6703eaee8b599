#include "offsim/sim/memory/mapped_files.hpp"

#include <algorithm>
#include <utility>

namespace offsim {
namespace {

// save_pretrained's default in diffusers. A workload does not say how its checkpoint is really cut.
constexpr Bytes kShardBytes{10'000'000'000};

}  // namespace

MappedFiles::MappedFiles(const Workload& workload, const Program& program) : views_(program.buffers.size()) {
  Table<TensorId, BufferId> mapped(workload.tensors.size());
  for (const BufferId id : program.mapped) mapped[program.buffers[id].tensors.front()] = id;
  for (const Component& component : workload.components) {
    files_.emplace_back();
    for (const TensorId id : component.tensors) {
      if (!mapped[id].valid()) continue;
      const Tensor& tensor = workload.tensors[id];
      const Bytes bytes = tensor.shares.valid() ? Bytes() : tensor.bytes;
      // A native runtime never looks at a tensor's pages again once it has copied them.
      if (program.native || files_.back().size + bytes > kShardBytes) files_.emplace_back();
      views_[mapped[id]] = {static_cast<std::int32_t>(files_.size() - 1), bytes};
      files_.back().size += bytes;
      ++files_.back().views;
    }
  }
}

Bytes MappedFiles::read(BufferId id, Bytes bytes) {
  const Bytes fresh = std::min(views_[id].unread, bytes);
  views_[id].unread -= fresh;
  if (fresh > Bytes(0)) ++changes_;
  files_[views_[id].file].read += fresh;
  resident_ += fresh;
  return fresh;
}

Bytes MappedFiles::release(BufferId id) {
  File& file = files_[std::exchange(views_[id], {}).file];
  ++changes_;
  if (--file.views > 0) return {};
  resident_ -= file.read;
  return file.read;
}

// No change is ever undone, so their number tells the states of one run apart.
void MappedFiles::walk(StateWalk& walk) const { walk.value(changes_); }

}  // namespace offsim
