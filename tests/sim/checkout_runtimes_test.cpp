// Which models musubi-tuner, LightX2V and FlexGen load, and with which flags, by their source.
#include <fmt/format.h>

#include "offsim/core/error.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/catalog.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"
#include "support/catch.hpp"

namespace offsim::checkout_runtimes_test {
namespace {

Workload in_catalog(std::string_view name) {
  Workload workload = load_entry(*find_in_catalog(name));
  set_steps(workload, 4);
  return workload;
}

}  // namespace

TEST_CASE("musubi swaps at most 34 blocks of Flux, and only Krea 2 has the upload-only mode") {
  Workload flux = in_catalog("flux-dev");
  CHECK(flags_for(flux, "musubi") == "--blocks_to_swap 34");
  CHECK_THROWS_WITH(lower(flux, "musubi:blocks_to_swap=35"), Says("at most 34"));
  CHECK_THAT(why_not_runnable(flux, "musubi:h2d_only=true").value(), Says("has no --block_swap_h2d_only"));
  CHECK_THAT(why_not_runnable(flux, "musubi:blocks_to_swap=1").value(), Says("on the host"));
  set_weight_storage(flux, "fp8");
  CHECK(flags_for(flux, "musubi:blocks_to_swap=8") == "--blocks_to_swap 8 --fp8 --fp8_t5");
}

TEST_CASE("LightX2V holds one block of Wan's text encoder, beside its embedding table") {
  const Workload wan = in_catalog("wan-14b");
  const Prediction prediction = simulate(wan, lower(wan, "lightx2v"), preset("ideal"));
  const double table = 2.0 * 256'384 * 4096;
  const double block = 2.0 * 4096 * (4 * 4096 + 3 * 10'240);
  CHECK(prediction.hazards.empty());
  CHECK(prediction.passes.front().peak_weight_bytes.real() == Approx(table + block).epsilon(1e-3));
  CHECK(prediction.passes[1].h2d_bytes.real() == Approx(24 * block).epsilon(1e-3));
  // The table stays beside the VAE, which it runs in bf16.
  CHECK(simulate(wan, lower(wan, "lightx2v"), preset("rtx-4070")).timing.fits_device);
}

TEST_CASE("musubi recycles its pinned buffers, so it pins one block more than it swaps") {
  std::string table = "name,bytes,compute_ms\n";
  for (int block = 0; block < 20; ++block) table += fmt::format("blocks.{},512MiB,10\n", block);
  Workload workload = parse_layer_table(table, "table.csv");
  set_steps(workload, 10);
  const int swapped = GENERATE(8, 15);
  const Program program =
      lower(workload, fmt::format("musubi:blocks_to_swap={},use_pinned_memory=true", swapped));
  CHECK(run_engine(workload, program, preset("rtx-4090")).peak_pinned == kMiB * 512 * (swapped + 1));
}

TEST_CASE("a runtime has no flags for a model, a mode or a weight type that it does not load") {
  const Workload llama = in_catalog("llama-3-8b");
  for (const char* schedule : {"musubi", "lightx2v", "flexgen"}) CHECK_FALSE(flags_for(llama, schedule));
  const Workload flux = in_catalog("flux-dev");
  for (const char* schedule : {"lightx2v", "flexgen"}) CHECK_FALSE(flags_for(flux, schedule));

  const Workload z_image = in_catalog("z-image-turbo");
  CHECK(flags_for(z_image, "lightx2v:lazy_load=true"));
  CHECK_FALSE(flags_for(z_image, "lightx2v:offload_granularity=phase"));

  Workload wan = select_component(in_catalog("wan-14b"), "transformer");
  Workload narrow = wan;
  set_weight_storage(narrow, "w8a8");
  CHECK_THAT(flags_for(narrow, "lightx2v").value(), Says(R"("dit_quant_scheme": "fp8-sgl")"));
  set_weight_storage(wan, "4bit");
  for (const char* schedule : {"musubi", "lightx2v", "accelerate-auto:max_memory=4GiB"})
    CHECK(why_not_runnable(wan, schedule));
}

}  // namespace offsim::checkout_runtimes_test
