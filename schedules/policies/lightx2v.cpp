#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "offsim/schedules/policies/lockstep.hpp"
#include "offsim/schedules/policies/model_support.hpp"

// LightX2V's offload: two device buffers for each list of blocks, or one for each phase of a block.
namespace offsim::lightx2v {
namespace {

// From lightx2v/models/networks, and the runners' keys for their text encoders.
struct Model {
  std::string_view class_name;
  std::vector<std::string_view> lists;
  std::string_view encoder;
  bool has_phases = false;
  bool loads_lazily = false;
  bool returns_the_rest = true;  // weights outside the blocks come and go with each step
};

const std::vector<Model>& models() {
  static const std::vector<Model> all{
      {"Flux2Transformer2DModel",
       {"transformer_blocks", "single_transformer_blocks"},
       "",
       false,
       false,
       false},
      {"HunyuanVideo15Transformer3DModel", {"transformer_blocks"}, "qwen25vl"},
      {"LTX2VideoTransformer3DModel", {"transformer_blocks"}, "gemma"},
      {"LongCatImageTransformer2DModel", {"transformer_blocks", "single_transformer_blocks"}, ""},
      {"QwenImageTransformer2DModel", {"transformer_blocks"}, "qwen25vl", true, true},
      {"WanTransformer3DModel", {"blocks"}, "t5", true, true},
      {"ZImageTransformer2DModel", {"layers"}, "qwen3", false, true}};
  return all;
}

// Any other model is studied in its main lists, with every mode.
Model model_of(const Workload& workload, ComponentId component) {
  const auto found = std::ranges::find(models(), model_class(workload, component), &Model::class_name);
  return found != models().end() ? *found : Model{"", {}, "", true, true, false};
}

// Wan's block reads its own table of modulations as it starts, and that is part of the first phase.
void give_tables_to_first_phases(const Workload& workload, const BlockList& blocks, Division& phases) {
  const std::size_t in_a_block = phases.units.size() / blocks.size();
  for (std::size_t block = 0; block < blocks.size(); ++block) {
    Unit& first = phases.units[block * in_a_block];
    first.modules.push_back(blocks[block]);
    for (const TensorId tensor : workload.modules[blocks[block]].tensors) {
      if (std::erase(phases.rest.tensors, tensor) == 0) continue;
      first.tensors.push_back(tensor);
      first.bytes += workload.tensors[tensor].bytes;
      phases.rest.bytes -= workload.tensors[tensor].bytes;
    }
  }
}

Lockstep::Loop loop_of(const Workload& workload, ComponentId component, const Options& options) {
  const Model model = model_of(workload, component);
  const std::vector<BlockList> lists = named_block_lists(workload, component, model.lists);
  Lockstep::Loop loop{.blocks = end_to_end(lists)};
  if (options.text("offload_granularity") == "block") {
    loop.division = divide(workload, component, loop.blocks);
    for (const BlockList& list : lists) loop.rings.push_back({list.size()});
    return loop;
  }
  std::vector<std::vector<ModuleId>> phases;
  for (const BlockList& list : lists) {
    const std::vector<std::vector<ModuleId>> own = phases_of(workload, component, list);
    loop.rings.push_back({own.size(), std::max<std::size_t>(2, own.size() / list.size())});
    phases.insert(phases.end(), own.begin(), own.end());
  }
  loop.division = divide(workload, component, phases);
  if (model.class_name.starts_with("Wan") && !loop.blocks.empty())
    give_tables_to_first_phases(workload, loop.blocks, loop.division);
  // Only phases are read while the block before them runs.
  if (options.flag("lazy_load")) loop.ahead = Lockstep::Ahead::AfterLaunches;
  return loop;
}

class StreamManager : public Lockstep {
 public:
  explicit StreamManager(const Target& target)
      : Lockstep(target, loop_of(target.builder.workload(), target.component, target.options)),
        home_(target.options.flag("lazy_load") ? Place::Disk : Place::Pinned),
        returns_the_rest_(model_of(workload_, target.component).returns_the_rest),
        root_(workload_.components[target.component].root) {}

  void set_up() {
    for (std::size_t unit = 0; unit < count(); ++unit) store(unit, home_);
    if (returns_the_rest_) store(rest(), Place::Pinned);
  }

  void load() {
    if (!returns_the_rest_) keep(rest());
  }

  void begin_pass(PassId) {
    if (returns_the_rest_) upload(rest(), kComputeStream, true);
  }

  void after_forward(ModuleId module) {
    Lockstep::after_forward(module);
    if (module != root_ || !returns_the_rest_) return;
    passes_of_step_ = (passes_of_step_ + 1) % workload_.period;
    if (passes_of_step_ > 0) return;
    for (const Piece& piece : pieces(rest()))
      builder_.emit(op::Copy{piece.device->buffer, piece.host->buffer, kComputeStream, true});
    drop(rest());
  }

  void describe(State& state) const {
    Lockstep::describe(state);
    state.push_back(static_cast<std::int64_t>(passes_of_step_));
  }

 private:
  const Place home_;
  const bool returns_the_rest_;
  const ModuleId root_;
  std::size_t passes_of_step_ = 0;
};

// Wan's text encoder copies each block into one buffer just before it runs. Its embedding table is uploaded
// by the first prompt, and never leaves.
class T5Blocks : public Lockstep {
 public:
  explicit T5Blocks(const Target& target)
      : Lockstep(target, one_buffer(target.builder.workload(), target.component)) {}

  void set_up() {
    for (std::size_t unit = 0; unit < count(); ++unit) store(unit, Place::Pinned);
  }
  void load() { keep_for_good(rest()); }

 private:
  static Loop one_buffer(const Workload& workload, ComponentId component) {
    const BlockList blocks = main_blocks(workload, component);
    return {divide(workload, component, blocks), blocks, {{blocks.size(), 1}}, Ahead::Nothing};
  }
};

// It runs Wan's VAE in bf16, where diffusers takes float32. The kernels keep their recorded times.
void halve_activations_of_vae(Builder& builder, ComponentId component) {
  const Workload& workload = builder.workload();
  const auto is_wide = [&](TensorId id) { return workload.tensors[id].dtype == "float32"; };
  if (model_class(workload, component) != "AutoencoderKLWan" ||
      !std::ranges::all_of(workload.components[component].tensors, is_wide))
    return;
  for (const PassId id : passes_of(workload, component)) {
    Pass pass = workload.passes[id];
    for (Step& each : pass.steps) {
      if (auto* allocate = std::get_if<step::Allocate>(&each))
        allocate->bytes = Bytes((allocate->bytes.count() + 1) / 2);
    }
    builder.replace_pass(id, std::move(pass));
  }
}

Hooks hooks(const Target& target) {
  halve_activations_of_vae(target.builder, target.component);
  if (target.options.flag("cpu_offload")) {
    const bool is_t5 = model_class(target.builder.workload(), target.component) == "UMT5EncoderModel";
    return is_t5 && !is_denoiser(target) ? hooks_of<T5Blocks>(target) : denoiser_hooks<StreamManager>(target);
  }
  const ModuleId root = target.builder.workload().components[target.component].root;
  return {.set_up = [&weights = target.weights, root] { weights.to_device(root); }};
}

std::string flags(const Workload& workload, const Options& options) {
  const ComponentId main = main_component(workload);
  const std::string& offloads = options.text("cpu_offload");
  std::string text = fmt::format(R"("cpu_offload": {}, "offload_granularity": "{}", "lazy_load": {})",
                                 offloads, options.text("offload_granularity"), options.text("lazy_load"));
  if (workload.components.size() > 1) {
    for (const std::string_view part : {model_of(workload, main).encoder, std::string_view("vae")}) {
      if (!part.empty()) text += fmt::format(R"(, "{}_cpu_offload": {})", part, offloads);
    }
  }
  if (const std::string& type = workload.components[main].quantization.type; !type.empty())
    text += fmt::format(R"(, "dit_quantized": true, "dit_quant_scheme": "{}")",
                        type == "w8a8" ? "fp8-sgl" : type);
  return "{" + text + "}";
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>& assignments) {
  ModelSupport support{
      .runtime = "LightX2V", .weight_types = {"w8a8", "nvfp4"}, .quantizes_only_denoisers = true};
  for (const Model& model : models()) support.models.push_back(model.class_name);
  if (auto reason = why_not_loaded(support, workload, assignments)) return reason;
  if (auto reason = why_settings_differ(support.runtime, assignments)) return reason;
  const Options& options = assignments.front().options;
  const Model model = model_of(workload, main_component(workload));
  if (options.text("offload_granularity") == "phase" && !model.has_phases)
    return fmt::format("LightX2V does not offload {} by phases", model.class_name);
  if (options.flag("lazy_load") && !model.loads_lazily)
    return fmt::format("LightX2V does not load {} lazily", model.class_name);
  return std::nullopt;
}

std::vector<Dial> dials(const Workload& workload, const Machine&) {
  const Bytes whole = totals(workload).weight_bytes;
  const auto at = [whole](std::int64_t index) {
    return index == 0 ? Setting{"lightx2v"} : Setting{"lightx2v:cpu_offload=false", whole};
  };
  const auto only = [](const char* schedule) {
    return [schedule](std::int64_t) { return Setting{schedule}; };
  };
  return {{1, at},
          {0, only("lightx2v:offload_granularity=phase"), Dial::Worth::IfCheap},
          {0, only("lightx2v:lazy_load=true"), Dial::Worth::LastResort},
          {0, only("lightx2v:offload_granularity=phase,lazy_load=true"), Dial::Worth::LastResort}};
}

}  // namespace
}  // namespace offsim::lightx2v

namespace offsim {

Policy lightx2v_policy() {
  return {.name = "lightx2v",
          .help = "LightX2V's offload: fixed device buffers, and a host wait after each block or phase",
          .options = {switch_option("cpu_offload", true, "Offload at all"),
                      choice_option("offload_granularity", {"block", "phase"},
                                    "Move whole blocks, or their attention and feed-forward parts"),
                      switch_option("lazy_load", false, "Keep the blocks on disk")},
          .hooks = lightx2v::hooks,
          .flags = lightx2v::flags,
          .dials = lightx2v::dials,
          .runtime = {"LightX2V", "f8aee98", true},
          .cannot_run = lightx2v::cannot_run};
}

}  // namespace offsim
