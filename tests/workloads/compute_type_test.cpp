#include "offsim/workloads/compute_type.hpp"

#include "offsim/workloads/catalog.hpp"
#include "support/catch.hpp"

namespace offsim {

TEST_CASE("loading in fp16 converts a bf16 checkpoint, and keeps T5's last feed-forward layers in float32") {
  Workload t5 = select_component(load_entry(*find_in_catalog("flux-dev")), "text_encoder_2");
  const Bytes saved = totals(t5).weight_bytes;
  const Quantization& stored = t5.components[ComponentId(0)].quantization;
  set_16_bit_type(t5, "bf16");
  CHECK_FALSE(stored.while_loading);
  set_16_bit_type(t5, "fp16");
  CHECK(stored.while_loading);
  CHECK(stored.checkpoint_bytes == saved);
  CHECK(totals(t5).weight_bytes == saved + Bytes(2) * 24 * 10240 * 4096);
}

}  // namespace offsim
