// llama.cpp's llama-server on one CUDA GPU. docs/language-schedules.md has the rules.
#include <fmt/format.h>

#include <algorithm>

#include "offsim/core/error.hpp"
#include "offsim/core/text.hpp"
#include "offsim/schedules/policies/llama_cpp/dials.hpp"
#include "offsim/schedules/policies/llama_cpp/fit.hpp"
#include "offsim/workloads/language/conversion.hpp"

namespace offsim::llama_cpp {
namespace {

constexpr std::int64_t kMostTokens = 1 << 30;
constexpr std::int64_t kMostSlots = 256;  // LLAMA_MAX_SEQ

std::vector<Override> overrides_in(const Options& options) {
  return options.has("override_tensor") ? parse_overrides(options.text("override_tensor"))
                                        : std::vector<Override>();
}

Settings given_settings(const Workload& workload, const Options& options) {
  const auto text = [&](const std::string& name) { return options.has(name) ? options.text(name) : ""; };
  const auto count = [&](const std::string& name, std::int64_t otherwise) {
    return options.has(name) ? options.count(name) : otherwise;
  };
  return {.gpu_layers = count("n_gpu_layers", kAllLayers),
          .cpu_moe_layers = options.flag("cpu_moe") ? kAllLayers : options.count("n_cpu_moe"),
          .cpu_ffn_layers = options.count("n_cpu_ffn"),
          .context = count("ctx_size", 0),
          .slots = count("parallel", workload.decoder->batch),
          .is_unified = options.flag("kv_unified"),
          .has_full_sliding_cache = options.flag("swa_full"),
          .cache_types = {text("cache_type_k"), text("cache_type_v")},
          .has_cache_on_host = options.flag("no_kv_offload"),
          .batch = options.count("batch_size"),
          .micro_batch = options.count("ubatch_size"),
          .offloads_operators = !options.flag("no_op_offload"),
          .is_mapped = options.text("load_mode") == "auto" || options.text("load_mode") == "mmap",
          .expert_cache = options.size("moe_cache_mib"),
          .cpu_share = options.number("moe_cache_cpu_share")};
}

bool leaves_placement_open(const Options& options) {
  return !options.has("n_gpu_layers") && !options.has("override_tensor") && !options.flag("cpu_moe") &&
         options.count("n_cpu_moe") == 0 && options.count("n_cpu_ffn") == 0;
}

bool runs_fit(const Options& options) { return options.flag("fit") && options.has("memory"); }

// The real --fit knows no prompt, and may leave too short a context. Here the run's length is the least.
Settings settings_of(const Workload& workload, const Layout& layout, const Options& options) {
  Settings settings = given_settings(workload, options);
  const std::int64_t streams = settings.is_unified ? 1 : settings.slots;
  const std::int64_t needed = layout.context_of_run(settings);
  std::int64_t least = std::max(needed, options.count("fit_ctx") * streams);
  if (settings.context == 0) {
    const std::int64_t trained = workload.decoder->longest_context * streams;
    settings.context = trained > 0 ? std::max(trained, needed) : least;
  }
  if (options.has("ctx_size")) least = settings.context;
  if (!runs_fit(options)) return settings;
  const Bytes room = options.size("memory") - options.size("fit_target");
  if (!shrink_context(layout, room, least, settings) && leaves_placement_open(options))
    fit_layers(layout, room, settings);
  return settings;
}

void spell_canonically(Options& options) {
  if (options.has("n_gpu_layers")) {
    const std::string given = lowercase(options.text("n_gpu_layers"));
    options.unset("n_gpu_layers");
    if (given == "all" || given == "-2") {
      options.set("n_gpu_layers", std::to_string(kAllLayers));
    } else if (given != "auto" && given != "-1") {
      options.set("n_gpu_layers",
                  std::to_string(parse_count(given, "llama-cpp n_gpu_layers", 0, kMostTokens)));
    }
  }
  if (options.has("override_tensor"))
    options.set("override_tensor", spell_overrides(overrides_in(options), "+"));
  if (options.flag("no_mmap")) options.set("load_mode", "none");
  options.set("no_mmap", "false");
  // With these given, --fit has nothing left to choose.
  if (!options.flag("fit") || (options.has("ctx_size") && !leaves_placement_open(options)))
    options.unset("memory");
}

void reject_cache_types(const Decoder& decoder, const CacheTypes& types) {
  const GgufType& keys = ggml_cache_type(decoder, types.keys);
  const GgufType& values = ggml_cache_type(decoder, types.values);
  for (const DecoderLayer& layer : decoder.layers) {
    const LayerCache& cache = layer.cache;
    if (cache.kind == CacheKind::Latent && &keys != &values)
      throw RejectedOptions(
          "llama-cpp: latent attention has one cache; give cache_type_k and cache_type_v one type");
    if (cache.key_width % keys.block_elements == 0 && cache.value_width % values.block_elements == 0)
      continue;
    throw RejectedOptions(fmt::format(
        "llama-cpp: heads of {} keys and {} values are no whole blocks of {} and {}; keep the cache in f16",
        cache.key_width, cache.value_width, keys.name, values.name));
  }
}

void reject_context(const Decoder& decoder, const Layout& layout, const Settings& settings) {
  if (settings.slots < decoder.batch || settings.slots > kMostSlots) {
    throw RejectedOptions(
        fmt::format("llama-cpp: a batch of {} needs as many slots, and parallel is {} of at most {}; "
                    "raise parallel or lower --batch",
                    decoder.batch, settings.slots, kMostSlots));
  }
  const std::int64_t needed = layout.tokens_of_sequence() * (settings.is_unified ? decoder.batch : 1);
  if (needed <= cells_of_sequence(settings)) return;
  throw RejectedOptions(
      fmt::format("llama-cpp: the prompt and the answer have {} tokens, which exceeds the context of {}; "
                  "give ctx_size={} or more",
                  needed, cells_of_sequence(settings), layout.context_of_run(settings)));
}

void check_expert_cache(const Workload& workload, const Layout& layout, const Settings& settings,
                        std::vector<std::string>& notes) {
  if (settings.expert_cache == Bytes(0)) return;
  if (!layout.has_experts())
    throw RejectedOptions("llama-cpp: moe_cache_mib needs a mixture of experts; leave it out");
  const std::vector<bool> served = layout.cacheable_layers(settings);
  const auto first = std::ranges::find(served, true);
  if (first == served.end()) {
    notes.emplace_back(
        "llama-cpp: no layer of the GPU has fused experts on the host, so the expert cache is off");
    return;
  }
  const ExpertLayer& layer = workload.mixture->layers[first - served.begin()];
  if (const Bytes least = expert_bytes(workload, layer, 0) * layer.top_k; settings.expert_cache < least) {
    throw RejectedOptions(
        fmt::format("llama-cpp: moe_cache_mib is too small for one token's experts of a layer, "
                    "which take {}; raise it",
                    format_bytes(least)));
  }
}

void note_effects(const Decoder& decoder, const Layout& layout, const Options& options,
                  const Settings& settings, std::vector<std::string>& notes) {
  const auto note = [&](std::string_view text) { notes.push_back(fmt::format("llama-cpp: {}", text)); };
  if (options.has("override_tensor") && !layout.is_overridden())
    note("override_tensor matches no tensor; their names are like blk.3.ffn_up.weight");
  if (settings.cpu_moe_layers > 0 && !layout.has_experts())
    note("the model has no experts to keep on the CPU; n_cpu_ffn does that for dense layers");
  if (settings.micro_batch > settings.batch)
    note(fmt::format("batch_size limits ubatch_size to {}", settings.batch));
  if (decoder.longest_context > 0 && layout.tokens_of_sequence() > decoder.longest_context) {
    note(fmt::format(
        "the run is longer than the {} tokens that the model was trained for, where llama-server stops",
        decoder.longest_context));
  }
  if (!options.has("ctx_size"))
    note(fmt::format("without ctx_size, the context is {} tokens", settings.context));
  if (options.has("n_gpu_layers") || settings.gpu_layers == kAllLayers) return;
  const bool splits_experts = layout.has_experts() && settings.first_overflowing < layout.layers();
  note(fmt::format("--fit puts {} of {} layers on the GPU{}", settings.gpu_layers, layout.counted_layers(),
                   splits_experts
                       ? fmt::format(", with experts on the CPU from layer {} on", settings.first_overflowing)
                       : ""));
}

void settle(const Workload& workload, const std::vector<ComponentId>&, Options& options,
            std::vector<std::string>& notes) {
  if (const auto reason = why_no_ggml_passes(workload)) {
    throw RejectedOptions(
        fmt::format("llama-cpp runs language models that generate text, but {}; give a GGUF file, "
                    "or such a model's config or catalog name",
                    printable(*reason)));
  }
  if (!options.flag("flash_attn"))
    throw RejectedOptions("llama-cpp: only flash attention is modelled; leave flash_attn out");
  spell_canonically(options);
  const Layout layout(workload, overrides_in(options));
  const Settings settings = settings_of(workload, layout, options);
  reject_cache_types(*workload.decoder, settings.cache_types);
  reject_context(*workload.decoder, layout, settings);
  check_expert_cache(workload, layout, settings, notes);
  note_effects(*workload.decoder, layout, options, settings, notes);
}

Hooks hooks(const Target& target) {
  const Workload& workload = target.builder.workload();
  const Layout layout(workload, overrides_in(target.options));
  return placed_hooks(target, layout.placement(settings_of(workload, layout, target.options)));
}

std::string flags(const Workload& workload, const Options& options) {
  const Decoder& decoder = *workload.decoder;
  std::vector<Override> overrides = overrides_in(options);
  const Layout layout(workload, overrides);
  const Settings settings = settings_of(workload, layout, options);
  if (overrides.empty()) overrides = overrides_of_fit(layout, settings);
  const bool has_all_layers = settings.gpu_layers >= layout.counted_layers();
  std::string text =
      fmt::format("llama-server -m {} -c {} -np {} -ngl {} -fa on",
                  decoder.file.empty() ? "MODEL.gguf" : shell_word(decoder.file), settings.context,
                  settings.slots, has_all_layers ? layout.usual_all_layers() : settings.gpu_layers);
  const auto add = [&](bool is_wanted, std::string_view flag, const auto& value) {
    if (is_wanted) text += fmt::format(" {} {}", flag, value);
  };
  add(!overrides.empty(), "-ot", shell_word(spell_overrides(overrides, ",")));
  add(settings.cpu_moe_layers > 0 && !options.flag("cpu_moe"), "--n-cpu-moe", settings.cpu_moe_layers);
  add(settings.cpu_ffn_layers > 0, "--n-cpu-ffn", settings.cpu_ffn_layers);
  add(settings.batch != kUsualBatch, "-b", settings.batch);
  add(settings.micro_batch != kUsualMicroBatch, "-ub", settings.micro_batch);
  const std::string_view keys = ggml_cache_type(decoder, settings.cache_types.keys).name;
  const std::string_view values = ggml_cache_type(decoder, settings.cache_types.values).name;
  add(keys != "f16", "--cache-type-k", keys);
  add(values != "f16", "--cache-type-v", values);
  add(options.text("load_mode") != "auto", "--load-mode", options.text("load_mode"));
  add(settings.expert_cache > Bytes(0), "--moe-cache-mib", settings.expert_cache.count() / kMiB.count());
  add(settings.expert_cache > Bytes(0) && settings.cpu_share > 0, "--moe-cache-cpu-share",
      settings.cpu_share);
  for (std::string name : {"cpu_moe", "kv_unified", "swa_full", "no_kv_offload", "no_op_offload"}) {
    if (!options.flag(name)) continue;
    std::ranges::replace(name, '_', '-');
    text += " --" + name;
  }
  return text;
}

std::optional<std::string> cannot_run(const Workload& workload, const std::vector<Assignment>&) {
  if (gguf_holds_weights(workload)) return std::nullopt;
  return fmt::format("llama.cpp loads GGUF files, which hold no {} weights",
                     printable(workload.components.front().quantization.type));
}

OptionSpec mebibytes_option(std::string name, std::string default_value, std::string help) {
  return {.name = std::move(name),
          .kind = OptionKind::Size,
          .default_value = std::move(default_value),
          .help = std::move(help),
          .unit = kMiB};
}

OptionSpec cache_type_option(std::string name, std::string help, std::string alias) {
  return {.name = std::move(name),
          .kind = OptionKind::Choice,
          .help = std::move(help),
          .choices = {"f16", "f32", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"},
          .aliases = {std::move(alias)},
          .when_unset = "--kv-type, else f16"};
}

std::vector<OptionSpec> option_specs() {
  return {
      {.name = "n_gpu_layers",
       .kind = OptionKind::Text,
       .help = "How many of the last layers are on the GPU, the output among them; or all",
       .aliases = {"ngl", "gpu_layers"},
       .when_unset = "by fit, else all"},
      count_option("n_cpu_moe", "0", 0, kAllLayers, "The experts of this many first layers stay on the host",
                   {"ncmoe"}),
      switch_option("cpu_moe", false, "All experts stay on the host", {"cmoe"}),
      count_option("n_cpu_ffn", "0", 0, kAllLayers,
                   "The dense feed-forward weights of this many first layers stay on the host", {"ncffn"}),
      {.name = "override_tensor",
       .kind = OptionKind::Text,
       .help = "REGEX=CPU or REGEX=CUDA0, joined by +; the first match places a tensor",
       .aliases = {"ot"},
       .when_unset = "none"},
      mebibytes_option("moe_cache_mib", "0", "Device memory for a cache of the host's experts"),
      {.name = "moe_cache_cpu_share",
       .kind = OptionKind::Number,
       .default_value = "0",
       .help = "The share of a full cache's misses that the CPU computes",
       .most = 1},
      count_option("ubatch_size", "512", 1, kMostTokens, "Tokens of the prompt that are run at once", {"ub"}),
      count_option("batch_size", "2048", 1, kMostTokens, "The most that ubatch_size can be", {"b"}),
      count_option("ctx_size", "", 0, kMostTokens,
                   "Tokens that the cache has room for; 0: as the model was trained", {"c", "n_ctx"}),
      cache_type_option("cache_type_k", "The type of the cached keys", "ctk"),
      cache_type_option("cache_type_v", "The type of the cached values", "ctv"),
      switch_option("no_kv_offload", false, "The cache stays on the host, and the CPU attends", {"nkvo"}),
      switch_option("swa_full", false, "Sliding layers keep the whole context"),
      count_option("parallel", "", 1, kMostSlots, "Slots, among which the context is divided", {"np"}),
      switch_option("kv_unified", false, "The slots share the whole context", {"kvu"}),
      switch_option("no_op_offload", false, "The CPU computes with the host's weights in large batches too"),
      choice_option("load_mode", {"auto", "mmap", "none", "mlock", "dio"},
                    "The first two map the host's weights; the others pin them", {"lm"}),
      switch_option("no_mmap", false, "The older name of load_mode=none"),
      switch_option("flash_attn", true, "Must be on", {"fa"}),
      switch_option("fit", true, "Chooses the context and the placement, where they are not given"),
      mebibytes_option("fit_target", "1024", "Device memory that fit leaves free"),
      count_option("fit_ctx", "4096", 1, kMostTokens, "The least context that fit chooses"),
      {.name = "memory",
       .kind = OptionKind::Size,
       .help = "The free device memory that fit finds",
       .from_machine = FromMachine::NativeFreeMemory}};
}

}  // namespace
}  // namespace offsim::llama_cpp

namespace offsim {

Policy llama_cpp_policy() {
  return {
      .name = "llama-cpp",
      .help = "llama.cpp: the CPU decodes with the weights that stay on the host, and prompts upload them",
      .options = llama_cpp::option_specs(),
      .settle = llama_cpp::settle,
      .hooks = llama_cpp::hooks,
      .flags = llama_cpp::flags,
      .dials = llama_cpp::dials,
      .runtime = {"llama.cpp", "f5e6915c2"},
      .cannot_run = llama_cpp::cannot_run,
      .applies_to = [](const Workload& workload, const Machine&) { return !why_no_ggml_passes(workload); },
      .solves_dials = true};
}

}  // namespace offsim
