// ComfyUI's choices, worked out by hand from its constants. test_runtime_logs.py compares with its real code.
#include <fmt/format.h>

#include <algorithm>

#include "offsim/schedules/policies/blocks.hpp"
#include "offsim/schedules/policies/comfyui/activations.hpp"
#include "offsim/schedules/schedule.hpp"
#include "offsim/sim/simulate.hpp"
#include "offsim/workloads/catalog.hpp"
#include "offsim/workloads/load.hpp"
#include "offsim/workloads/quantization/weight_storage.hpp"
#include "support/catch.hpp"

namespace offsim::comfyui_test {
namespace {

constexpr Bytes kMB{1'000'000};

Workload from_catalog(std::string_view name) {
  Workload workload = load_entry(*find_in_catalog(name));
  set_steps(workload, 2);
  return workload;
}

Prediction predict(const Workload& workload, const std::string& schedule, const Machine& machine) {
  return simulate(workload, lower(workload, with_memory_limit(schedule, machine)), machine);
}

bool has_note(const Prediction& prediction, std::string_view words) {
  return std::ranges::any_of(prediction.notes,
                             [&](const std::string& note) { return note.find(words) != std::string::npos; });
}

Workload twelve_operators() {
  std::string table = "name,bytes,compute_ms\n";
  for (int index = 0; index < 12; ++index)
    table += fmt::format("ops.{},{}MB,1\n", index, index % 3 == 2 ? 100 : 60);
  Workload workload = parse_layer_table(table, "table.csv");
  set_steps(workload, 3);
  return workload;
}

Machine gigabyte_card() {
  Machine machine = preset("ideal");
  machine.device_memory = kMB * 1000;
  return machine;
}

}  // namespace

TEST_CASE("dynamic VRAM keeps the largest operators in whole pages, beside a cast buffer for each stream") {
  // 1000 MB less 256 MiB and two buffers of 64 MiB leaves 17 pages, or 570 MB: the four 100s and two 60s.
  const Prediction two = predict(twelve_operators(), "comfyui", gigabyte_card());
  CHECK(two.passes.back().h2d_bytes == kMB * 6 * 60);
  CHECK(two.passes.back().d2h_bytes == Bytes(0));
  CHECK(two.timing.peak_device == kMB * 520 + kMiB * 128);
  CHECK(two.timing.peak_pinned == kMB * (360 + 100));  // the streamed ones, and staging for the others
  // One buffer leaves 19 pages, or 638 MB.
  CHECK(predict(twelve_operators(), "comfyui:async_offload=1", gigabyte_card()).passes.back().h2d_bytes ==
        kMB * 5 * 60);
}

TEST_CASE("dynamic VRAM stages what it has no RAM to pin") {
  const Counts staged = predict(twelve_operators(), "comfyui:pinnable=0", gigabyte_card()).passes.back();
  CHECK(staged.pin_bytes == kMB * 360);
  CHECK(staged.copy_waits == 6);
}

TEST_CASE("ComfyUI's estimates of activations are those of its formulas") {
  const auto mebibytes = [](const Workload& workload, ComponentId component) {
    return comfyui::estimated_activations(workload, component).real() / kMiB.real();
  };
  const Workload flux = from_catalog("flux-dev");
  CHECK(mebibytes(flux, main_component(flux)) == Approx(128 * 128 * 2 * 0.01 * 3.1));
  CHECK(mebibytes(flux, flux.stages.back().component) == Approx(2178 * 2));  // for each of 2^20 pixels
  CHECK(mebibytes(flux, flux.stages.front().component) == 0);
  const Workload wan = from_catalog("wan-14b");  // 81 frames of 832 by 480
  CHECK(mebibytes(wan, main_component(wan)) == Approx(21 * 104 * 60 * 2 * 0.01 * 5120 / 2222));
}

TEST_CASE("ComfyUI makes room for the VAE, and decodes in tiles only where that is not enough") {
  const std::string schedule =
      GENERATE("comfyui", "comfyui:disable_dynamic_vram=true", "comfyui:novram=true");
  const Workload flux = from_catalog("flux-dev");
  Machine machine = preset("rtx-3060");
  const Prediction whole = predict(flux, schedule, machine);
  CHECK(whole.fits);
  CHECK_FALSE(has_note(whole, "tiles"));

  // The VAE's 256 channels of 2^20 pixels take 512 MiB, and it holds several such images.
  machine.device_memory = kGiB * 3;
  const Prediction tiled = predict(flux, schedule, machine);
  CHECK(tiled.fits);
  CHECK(tiled.hazards.empty());
  // Squares cover each side 1.25 times, and tall and wide tiles one side 1.75 times: 1.5625 + 2 * 1.75.
  CHECK(has_note(tiled, "in tiles, which is 5.1 times the work"));
}

TEST_CASE("a tile borrows scratch memory for its own size, and not for the image's") {
  // A quarter of the image: 128 MiB for each tensor of 256 channels, where the whole image's convolutions
  // borrow 1 GiB.
  Machine machine = preset("rtx-3060");
  machine.device_memory = kGiB * 2;
  CHECK(predict(from_catalog("flux-dev"), "comfyui", machine).fits);
}

TEST_CASE("before it tiles, ComfyUI runs a float32 VAE in bf16, and a batch one image at a time") {
  Machine machine = preset("rtx-3060");
  const Prediction narrowed =
      predict(select_component(from_catalog("wan-14b"), "vae"), "comfyui", preset("rtx-4060"));
  CHECK(narrowed.fits);
  CHECK(has_note(narrowed, "computes vae in bfloat16"));
  CHECK_FALSE(has_note(narrowed, "tiles"));

  Workload batch = from_catalog("flux-dev");
  batch.settings["batch"] = "4";  // as if the recording were of four images
  machine.device_memory = kGiB * 3;
  const Prediction sliced = predict(batch, "comfyui", machine);
  CHECK(sliced.fits);
  CHECK_FALSE(has_note(sliced, "tiles"));
}

TEST_CASE("on a GPU without bf16, ComfyUI computes in fp16 where the model allows it, and else in fp32") {
  const Machine t4 = preset("t4");
  const auto compute_of = [&](const Workload& workload, const std::string& schedule) {
    return predict(workload, schedule, t4).timing.split.compute.real();
  };
  const auto denoiser_in = [](std::string_view name, const std::string& type) {
    Workload workload = select_component(from_catalog(name), "transformer");
    for (Kernel& kernel : workload.kernels) {
      if (kernel.dtype != "bfloat16") continue;
      kernel.dtype = type;
      if (type == "float32") kernel.bytes = kernel.bytes * 2;
    }
    return workload;
  };
  CHECK(compute_of(denoiser_in("flux-dev", "bfloat16"), "comfyui") ==
        Approx(compute_of(denoiser_in("flux-dev", "float16"), "prefetch")));
  CHECK(compute_of(denoiser_in("qwen-image", "bfloat16"), "comfyui") ==
        Approx(compute_of(denoiser_in("qwen-image", "float32"), "prefetch")));
}

TEST_CASE("Flux in fp8 is short of 16 GiB of RAM, as ComfyUI's issue 12334 reports") {
  Workload flux = from_catalog("flux-dev");
  set_weight_storage(flux, "fp8");
  Machine machine = preset("rtx-3060");
  machine.ram = kGiB * 16;
  const Prediction prediction = predict(flux, "comfyui:reserve_vram=2.5", machine);
  REQUIRE(prediction.shortfalls.size() == 1);
  CHECK(prediction.shortfalls.front().pool == MemoryPool::Ram);
}

TEST_CASE("dynamic VRAM pins no more than the RAM holds, and reads the rest from the checkpoint") {
  Machine machine = preset("rtx-3060");
  machine.ram = kGiB * 16;
  const Prediction prediction = predict(from_catalog("wan-14b"), "comfyui", machine);
  CHECK(prediction.fits);
  CHECK(prediction.timing.mapped_reads > Bytes(0));
}

TEST_CASE("ComfyUI has flags for the models that it loads") {
  Workload flux = from_catalog("flux-dev");
  CHECK(flags_for(flux, "comfyui") == "--async-offload 2");
  CHECK(flags_for(flux, "comfyui:disable_dynamic_vram=true,reserve_vram=1536MiB") ==
        "--disable-dynamic-vram --reserve-vram 1.5 --async-offload 2");
  CHECK_FALSE(flags_for(from_catalog("llama-3-8b"), "comfyui"));
  set_weight_storage(flux, "4bit");
  CHECK_FALSE(flags_for(flux, "comfyui"));
}

}  // namespace offsim::comfyui_test
