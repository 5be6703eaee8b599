#include "offsim/schedules/compiled.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "offsim/core/error.hpp"
#include "offsim/workloads/compile/compilation.hpp"

namespace offsim {
namespace {

// PyTorch's "torch.compile and Diffusers" guide compiles FLUX.1-dev in 67.4 s whole, in 9.6 s by blocks, and
// in 2.4 s by blocks from Inductor's cache. The first two constants are the line through the first two times.
constexpr double kCompilerStartSeconds = 7.0;
constexpr double kCompileSecondsPerOperator = 0.0225;
constexpr double kCachedCompileShare = 2.4 / 9.6;
constexpr double kCompileSecondsPerGraph = 0.1;  // assumed: tracing a frame and building its guards
// Assumed: checking a graph's guards and entering it, in units of Machine::hook_tensor_cost.
constexpr op::HostWork kGraphEntry{.tensors = 3};

struct CompiledGraph {
  std::size_t first_op = 0;
  KernelOrigin origin;
};

// How one body falls into graphs.
struct GraphCuts {
  std::vector<CompiledGraph> graphs;
  std::map<ModuleId, std::int32_t> hooks;  // how many are on each module that is compiled
  std::int64_t hook_breaks = 0;
  std::int64_t sync_breaks = 0;
  ModuleId first_hooked;
};

class GraphCutter {
 public:
  GraphCutter(const Workload& workload, const Program& program, ModuleId root)
      : workload_(workload),
        program_(program),
        compilation_(*workload.compilation),
        depth_(compilation_.settings.mode == CompileMode::Full ? 1 : 0),
        running_{root} {}

  GraphCuts cut(const Body& body) {
    for (position_ = 0; position_ < body.ops.size(); ++position_) std::visit(*this, body.ops[position_]);
    return std::move(cuts_);
  }

  // Module.compile() traces the module's own hooks, so those on a region break it too.
  void operator()(const op::Enter& enter) {
    const bool is_region = compilation_.regions.contains(enter.module);
    if (hooks_ > 0 && (is_region || depth_ > 0)) cuts_.hooks[enter.module] = hooks_;
    if (hooks_ > 0 ? is_region || depth_ > 0 : offloading_ && inside_region()) count_hook_break(enter.module);
    offloading_ = false;
    hooks_ = 0;
    depth_ += is_region ? 1 : 0;
    running_.push_back(enter.module);
  }
  void operator()(const op::Exit& exit) {
    settle_offloading();
    if (running_.size() > 1) running_.pop_back();
    if (compilation_.regions.contains(exit.module) && --depth_ == 0) open_ = false;
  }
  void operator()(const op::Launch& launch) {
    if (launch.stream != kComputeStream) return offload();
    settle_offloading();
    const KernelOrigin* origin = compiled_origin(workload_, launch.kernel);
    if (origin != nullptr && !open_) cuts_.graphs.push_back({.first_op = position_});
    open_ = origin != nullptr;
    if (!open_) return;
    KernelOrigin& graph = cuts_.graphs.back().origin;
    graph = {graph.operators + origin->operators, mix_hash(graph.code, origin->code),
             mix_hash(graph.shape, origin->shape)};
  }
  void operator()(const op::HostWaitStream& wait) {
    if (!wait.by_model) return offload();
    if (!open_ || compilation_.settings.fullgraph) return;
    ++cuts_.sync_breaks;
    open_ = false;
  }
  void operator()(const op::HostWork& work) {
    hooks_ += work.hooks;
    if (work.hooks > 0) offload();
  }
  void operator()(const op::Allocate& allocate) { touch(allocate.buffer); }
  void operator()(const op::Free& free) { touch(free.buffer); }
  void operator()(const op::Delay&) {}
  void operator()(const auto&) { offload(); }

 private:
  void offload() {
    offloading_ = true;
    open_ = false;
  }
  void touch(BufferId buffer) {
    if (!program_.buffers[buffer].tensors.empty()) offload();
  }
  [[nodiscard]] bool inside_region() const { return depth_ > 0 && running_.size() > 1; }
  void settle_offloading() {
    if (offloading_ && inside_region()) count_hook_break(running_.back());
    offloading_ = false;
    hooks_ = 0;
  }
  void count_hook_break(ModuleId module) {
    if (cuts_.hook_breaks++ == 0) cuts_.first_hooked = module;
  }

  const Workload& workload_;
  const Program& program_;
  const Compilation& compilation_;
  GraphCuts cuts_;
  std::size_t position_ = 0;
  int depth_;  // of compiled regions
  std::vector<ModuleId> running_;
  bool open_ = false;        // the next compiled kernel continues the last graph
  bool offloading_ = false;  // the offloader has acted since the last marker or kernel
  std::int32_t hooks_ = 0;
};

// Dynamo's cache for one component.
class GraphCache {
 public:
  explicit GraphCache(CompileShapes shapes) : shapes_(shapes) {}

  // What a pass adds to the cache, or nothing.
  std::optional<WarmUp> meet(const GraphCuts& cuts) {
    const bool hooks_removed = note_hooks(cuts);
    double seconds = hooks_removed ? kCachedCompileShare * spent_seconds_ : 0;
    WarmUp::Cause cause = hooks_removed ? WarmUp::Cause::HooksRemoved : WarmUp::Cause::NewShape;
    if (compiled_.empty() && !cuts.graphs.empty()) seconds += spend(kCompilerStartSeconds);
    for (const CompiledGraph& graph : cuts.graphs) {
      std::set<std::uint64_t>& known = compiled_[graph.origin.code];
      if (covers(known, graph.origin.shape)) continue;
      if (known.empty() && !hooks_removed) cause = WarmUp::Cause::NewCode;
      known.insert(graph.origin.shape);
      seconds += spend(kCompileSecondsPerGraph +
                       kCompileSecondsPerOperator * static_cast<double>(graph.origin.operators));
    }
    if (seconds == 0) return std::nullopt;
    return WarmUp{.time = from_seconds(seconds), .cause = cause};
  }

 private:
  [[nodiscard]] bool covers(const std::set<std::uint64_t>& known, std::uint64_t shape) const {
    const bool is_dynamic = (shapes_ == CompileShapes::Dynamic && !known.empty()) ||
                            (shapes_ == CompileShapes::Automatic && known.size() > 1);
    return is_dynamic || known.contains(shape);
  }

  // Dynamo guards on a module's hooks. With one fewer it traces again, and finds the kernels in Inductor's
  // cache.
  bool note_hooks(const GraphCuts& cuts) {
    bool removed = false;
    for (const auto& [module, count] : cuts.hooks) {
      std::int32_t& fewest = fewest_hooks_.try_emplace(module, count).first->second;
      removed = removed || count < fewest;
      fewest = std::min(fewest, count);
    }
    return removed;
  }

  double spend(double seconds) {
    spent_seconds_ += seconds;
    return seconds;
  }

  CompileShapes shapes_;
  std::map<std::uint64_t, std::set<std::uint64_t>> compiled_;  // the shapes of each code
  std::map<ModuleId, std::int32_t> fewest_hooks_;
  double spent_seconds_ = 0;
};

void refuse_hook_break(const Workload& workload, const Component& component, const GraphCuts& cuts) {
  if (!workload.compilation->settings.fullgraph || cuts.hook_breaks == 0) return;
  const std::string& name = workload.modules[cuts.first_hooked].name;
  throw RejectedOptions(
      fmt::format("--fullgraph raises under this schedule, because the offload hook at {}{}{} breaks the "
                  "graph; leave out "
                  "--fullgraph, or use --compile regional with resident or accelerate-model",
                  component.name, name.empty() ? "" : ".", name));
}

// A measured first compilation sets the scale of the later ones.
void scale_to(std::vector<WarmUp>& warm_ups, Nanoseconds first) {
  if (warm_ups.empty()) return;
  const double scale = first.real() / warm_ups.front().time.real();
  for (WarmUp& warm_up : warm_ups) warm_up.time = Nanoseconds::rounded(warm_up.time.real() * scale);
}

CompileActivity follow_compiler(const Workload& workload, const Program& program,
                                std::map<BodyId, GraphCuts>& cuts_of) {
  const Compilation& compilation = *workload.compilation;
  CompileActivity activity;
  std::map<ComponentId, GraphCache> caches;
  for (std::size_t stage = 0; stage < program.stages.size(); ++stage) {
    const ComponentId id = workload.stages[stage].component;
    if (!compilation.components.contains(id)) continue;
    const Component& component = workload.components[id];
    GraphCache& cache = caches.try_emplace(id, compilation.settings.shapes).first->second;
    std::int64_t pass = 0;
    for (const Repeat& repeat : program.stages[stage]) {
      const auto [entry, is_new] = cuts_of.try_emplace(repeat.body);
      GraphCuts& cuts = entry->second;
      if (is_new) {
        cuts = GraphCutter(workload, program, component.root).cut(program.bodies[repeat.body]);
        refuse_hook_break(workload, component, cuts);
        if (const auto warm_up = cache.meet(cuts)) {
          activity.warm_ups.push_back({stage, pass, warm_up->time, warm_up->cause});
        }
      }
      if (stage <= workload.repeated_stage || activity.graphs == 0) {
        activity.graphs = std::ssize(cuts.graphs);
        activity.hook_breaks = cuts.hook_breaks;
        activity.sync_breaks = cuts.sync_breaks;
      }
      pass += repeat.times;
    }
  }
  if (const auto& given = compilation.settings.compile_time) scale_to(activity.warm_ups, *given);
  return activity;
}

void add_graph_entries(Body& body, const GraphCuts& cuts) {
  std::vector<Op> ops;
  auto graph = cuts.graphs.begin();
  for (std::size_t position = 0; position < body.ops.size(); ++position) {
    if (graph != cuts.graphs.end() && graph->first_op == position) {
      ops.emplace_back(kGraphEntry);
      ++graph;
    }
    ops.push_back(body.ops[position]);
  }
  body.ops = std::move(ops);
}

// A warm-up is always the first pass of a repeat, since it is a body's first use. The compiler times its
// kernels on the device, so earlier work hides none of it.
void add_warm_up(Program& program, const WarmUp& warm_up, LabelId label) {
  std::vector<Repeat>& repeats = program.stages[warm_up.stage];
  auto repeat = repeats.begin();
  for (std::int64_t pass = 0; pass < warm_up.pass; ++repeat) pass += repeat->times;
  Body body = program.bodies[repeat->body];
  body.ops.insert(body.ops.begin(), {op::HostWaitStream{.stream = kComputeStream, .by_model = true},
                                     op::Delay{warm_up.time, label}});
  if (--repeat->times == 0) repeat = repeats.erase(repeat);
  repeats.insert(repeat, {program.bodies.add(std::move(body)), 1});
}

}  // namespace

void apply_compilation(const Workload& workload, Program& program) {
  if (!is_compiled(workload)) return;
  const Compilation& compilation = *workload.compilation;
  std::map<BodyId, GraphCuts> cuts_of;
  const CompileActivity activity = follow_compiler(workload, program, cuts_of);
  for (const auto& [body, cuts] : cuts_of) add_graph_entries(program.bodies[body], cuts);
  program.notes.insert(program.notes.end(), compilation.notes.begin(), compilation.notes.end());
  if (compilation.settings.warm) return;
  const LabelId label = program.labels.add("torch.compile");
  for (const WarmUp& warm_up : activity.warm_ups) add_warm_up(program, warm_up, label);
}

CompileActivity compile_activity(const Workload& workload, const Program& program) {
  std::map<BodyId, GraphCuts> cuts_of;
  return follow_compiler(workload, program, cuts_of);
}

std::vector<Nanoseconds> without_compile_time(const Workload& workload, const Program& program,
                                              std::vector<Nanoseconds> passes) {
  if (!is_compiled(workload) || workload.compilation->settings.warm) return passes;
  for (const WarmUp& warm_up : compile_activity(workload, program).warm_ups) {
    auto index = static_cast<std::size_t>(warm_up.pass);
    for (std::size_t stage = 0; stage < warm_up.stage; ++stage) index += workload.stages[stage].passes.size();
    passes[index] -= warm_up.time;
  }
  return passes;
}

}  // namespace offsim
