#include "offsim/schedules/policies/offloaded_cache.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "offsim/core/error.hpp"
#include "offsim/schedules/step_emitter.hpp"
#include "offsim/workloads/language/decoder.hpp"

namespace offsim::offloaded_cache {
namespace {

// Follows Cache.update in transformers 5.27.1.
class OffloadedLayers {
 public:
  OffloadedLayers(const Target& target, Hooks inner)
      : builder_(target.builder),
        weights_(target.weights),
        decoder_(*builder_.workload().decoder),
        inner_(std::move(inner)),
        prefetch_(builder_.stream("cache prefetch")),
        reached_(builder_.new_event()),
        layers_(decoder_.layers.size()) {}

  void emit(const Pass& pass) {
    StepEmitter emitter(builder_, weights_, inner_);
    std::set<std::int32_t> own_slots;
    const Overloaded take{[&](const step::Allocate& allocate) {
                            if (!is_offloaded(allocate.cache)) return emitter(allocate);
                            own_slots.insert(allocate.slot);
                            // Outside all modules it is the pass's input, which now waits on the host.
                            if (emitter.running().valid()) extend(allocate, emitter.running());
                          },
                          [&](const step::Free& free) {
                            if (own_slots.erase(free.slot) == 0) emitter(free);
                          },
                          [&](const step::Run& run) {
                            if (run.cache == kNoCache || run.cache != updated_) return emitter(run);
                            emitter(run, use_in(builder_.kernel(run.kernel)));
                          },
                          [&](const step::Exit& exit) {
                            if (exit.module == updater_) end_update();
                            emitter(exit);
                          },
                          [&](const auto& other) { emitter(other); }};
    for (const Step& each : pass.steps) std::visit(take, each);
  }

  void release() {
    wait_stream(kComputeStream, prefetch_);
    for (Layer& layer : layers_) {
      free_all(layer.host);
      free_all(layer.fetched);
    }
  }

  void describe(State& state) const {
    for (const Layer& layer : layers_) {
      for (const auto* parts : {&layer.host, &layer.fetched})
        state.push_back(parts->empty() ? -1 : parts->front().buffer.index);
    }
  }

 private:
  struct Part {  // the keys or the values
    BufferId buffer;
    Bytes bytes;
  };
  struct Layer {
    std::vector<Part> host;
    std::vector<Part> fetched;
  };
  enum class Role : std::uint8_t { Host, Fetched, Extended };

  [[nodiscard]] bool is_offloaded(std::int32_t layer) const {
    return layer != kNoCache && cache_bytes_per_token(decoder_, static_cast<std::size_t>(layer)) > Bytes(0);
  }

  void add_part(std::vector<Part>& parts, std::int32_t layer, Role role, Bytes bytes) {
    BufferId& id = buffers_[{layer, parts.size(), role, bytes}];
    if (!id.valid()) {
      id = builder_.declare({.name = fmt::format("cache of layer {}", layer),
                             .place = role == Role::Host ? Place::Pinned : Place::Device,
                             .bytes = bytes,
                             .contents = Contents::State});
    }
    builder_.emit(op::Allocate{id, role == Role::Fetched ? prefetch_ : kComputeStream});
    parts.push_back({id, bytes});
  }

  void free_all(std::vector<Part>& parts) {
    for (const Part& part : std::exchange(parts, {})) builder_.emit(op::Free{part.buffer});
  }

  void wait_stream(StreamId waiter, StreamId other) {
    builder_.emit(op::RecordEvent{reached_, other});
    builder_.emit(op::StreamWait{waiter, reached_});
  }

  void extend(const step::Allocate& allocate, ModuleId running) {
    if (updated_ != allocate.cache) {
      end_update();
      updated_ = allocate.cache;
      updater_ = running;
      builder_.work({.hooks = 1});
      wait_stream(kComputeStream, prefetch_);
      wait_stream(prefetch_, kComputeStream);
      prefetch_after(updated_);
    }
    add_part(extended_, updated_, Role::Extended, allocate.bytes);
  }

  void prefetch_after(std::int32_t layer) {
    const auto count = static_cast<std::int32_t>(layers_.size());
    for (layer = (layer + 1) % count; !is_offloaded(layer);) layer = (layer + 1) % count;
    Layer& next = layers_[layer];
    for (const Part& part : next.host) {
      add_part(next.fetched, layer, Role::Fetched, part.bytes);
      builder_.emit(op::Copy{part.buffer, next.fetched.back().buffer, prefetch_, false});
    }
    free_all(next.host);
  }

  // The kernels that append a token come first. The copy back follows them, ahead of the attention.
  std::vector<Read> use_in(const Kernel& kernel) {
    const bool appends = kernel.kind == KernelKind::Elementwise && layers_[updated_].host.empty();
    if (!appends) offload();
    std::vector<Read> reads;
    for (const Part& part : layers_[updated_].fetched) reads.push_back({.buffer = part.buffer});
    for (const Part& part : extended_)
      reads.push_back({.buffer = part.buffer, .kind = appends ? ReadKind::Update : ReadKind::Local});
    return reads;
  }

  void offload() {
    Layer& layer = layers_[updated_];
    free_all(layer.fetched);
    for (std::size_t index = layer.host.size(); index < extended_.size(); ++index) {
      add_part(layer.host, updated_, Role::Host, extended_[index].bytes);
      builder_.emit(op::Copy{extended_[index].buffer, layer.host.back().buffer, kComputeStream, false});
    }
  }

  void end_update() {
    if (updated_ == kNoCache) return;
    offload();
    free_all(extended_);
    updated_ = kNoCache;
    updater_ = ModuleId();
  }

  Builder& builder_;
  const Weights& weights_;
  const Decoder& decoder_;
  const Hooks inner_;
  const StreamId prefetch_;
  const EventId reached_;
  std::vector<Layer> layers_;
  std::int32_t updated_ = kNoCache;
  ModuleId updater_;
  std::vector<Part> extended_;
  std::map<std::tuple<std::int32_t, std::size_t, Role, Bytes>, BufferId> buffers_;
};

bool has_cache_to_offload(const Workload& workload) {
  return workload.decoder && !workload.decoder->has_ggml_passes && !workload.decoder->has_encoder;
}

std::vector<Dial> dials(const Workload& workload, const Machine&) {
  return {{0, [weights = totals(workload).weight_bytes](std::int64_t) {
             return Setting{"offloaded-cache", weights};
           }}};
}

Hooks hooks(const Target& target) { return around(target, find_policy("resident").hooks(target)); }

void settle(const Workload& workload, const std::vector<ComponentId>&, Options&, std::vector<std::string>&) {
  require_cache(workload);
}

void python(const Workload& workload, const std::vector<Assignment>& assignments, PythonCode& code) {
  find_policy("resident").python(workload, assignments, code);
  write_python(code);
}

}  // namespace

Hooks around(const Target& target, Hooks inner) {
  const auto layers = std::make_shared<OffloadedLayers>(target, inner);
  Hooks outer = inner;
  outer.emit_pass = [layers, &builder = target.builder](const PassStart& start) {
    layers->emit(builder.pass(start.pass));
  };
  outer.end_run = [layers, end_run = inner.end_run] {
    layers->release();
    if (end_run) end_run();
  };
  outer.describe = [layers, describe = std::move(inner.describe)](State& state) {
    layers->describe(state);
    if (describe) describe(state);
  };
  return outer;
}

void require_cache(const Workload& workload) {
  if (has_cache_to_offload(workload)) return;
  throw RejectedOptions(
      fmt::format("the offloaded cache is for a decoder-only model that transformers runs, and {} is not one",
                  workload.name));
}

void write_python(PythonCode& code) {
  code.lines.emplace_back(R"(model.generation_config.cache_implementation = "offloaded")");
}

}  // namespace offsim::offloaded_cache

namespace offsim {

Policy offloaded_cache_policy() {
  return {.name = "offloaded-cache",
          .help = R"(transformers' cache_implementation="offloaded", with every weight on the device)",
          .settle = offloaded_cache::settle,
          .hooks = offloaded_cache::hooks,
          .python = offloaded_cache::python,
          .dials = offloaded_cache::dials,
          .runtime = {"transformers", "5.27.1", true},
          .applies_to = [](const Workload& workload, const Machine&) {
            return offloaded_cache::has_cache_to_offload(workload);
          }};
}

}  // namespace offsim
