#include "offsim/workloads/machines/ram_rate.hpp"

#include "offsim/core/error.hpp"
#include "support/catch.hpp"

namespace offsim {

TEST_CASE("memory modules are read as people type them") {
  const Figure two_channels = parse_ram_rate("ddr5-6000x2", "--ram-rate");
  const double nominal = 6000e6 * 8 * 2;
  CHECK(two_channels.slow > nominal / 3);
  CHECK(two_channels.slow < two_channels.value);
  CHECK(two_channels.fast <= nominal);
  for (const char* text : {"DDR5-6000", " ddr5 6000 x 2", "DDR5-6000 MT/s, dual channel", "ddr5_6000MHz 2ch",
                           "DDR5-6000×2", "ddr5-6000 128-bit"}) {
    INFO(text);
    CHECK(parse_ram_rate(text, "--ram-rate").value == two_channels.value);
  }
  CHECK(parse_ram_rate("LPDDR5X-8000 256bit", "").source == "lpddr5x-8000x4");
  CHECK(parse_ram_rate("ddr4-3200x8", "").source == "ddr4-3200x8");
}

TEST_CASE("a rate of RAM is sustained as it is given") {
  const Figure rate = parse_ram_rate("60GB/s", "--ram-rate");
  CHECK((rate.value == 60e9 && rate.slow == 60e9 && rate.fast == 60e9));
}

TEST_CASE("a wrong rate of RAM is refused with what to write") {
  for (const char* text :
       {"", "fast", "ddr5", "ddr5x2", "ddr5-6000x", "ddr5-6000-2", "ddr6-9000", "ddr5-6000x2x2"}) {
    INFO(text);
    CHECK_THROWS_WITH(parse_ram_rate(text, "--ram-rate"),
                      Catch::StartsWith("--ram-rate") && Catch::Contains("ddr5-6000x2,"));
  }
  CHECK_THROWS_WITH(parse_ram_rate("ddr5-600x2", ""), Catch::Contains("3200 to 12800"));
  CHECK_THROWS_WITH(parse_ram_rate("ddr5-6000x0", ""), Catch::Contains("1 to 64 channels"));
  CHECK_THROWS_AS(parse_ram_rate("60", ""), InputError);
}

TEST_CASE("no upload is faster than the RAM, and assumed cores do not hold a given RAM back") {
  Machine machine = preset("rtx-4090");
  set_ram_rate(machine, parse_ram_rate("5GB/s", ""));
  CHECK(machine.pinned_upload_rate.value == 5e9);
  CHECK(machine.pageable_upload_rate.fast == 5e9);

  Machine own_cores = machine;
  own_cores.cores_are_assumed = false;
  for (Machine* each : {&machine, &own_cores}) set_ram_rate(*each, parse_ram_rate("400GB/s", ""));
  CHECK(machine.cpu_cores * machine.core_read_rate.value >= 400e9);
  CHECK(own_cores.cpu_cores == preset("rtx-4090").cpu_cores);
}

TEST_CASE("a machine file without the CPU's figures opens, and its CPU is not free") {
  std::string file = R"({"format": "offsim-machine", "version": 1, "context_bytes": 1000)";
  for (const NamedFigure& named : named_figures()) {
    if (named.required) file += ", \"" + std::string(named.key) + "\": 1";
  }
  const Machine machine = parse_machine(file + GENERATE("}", R"(, "caching_allocators": true})"), "old.json");
  CHECK(machine.ram_rate.value > 0);
  CHECK(as_native(machine).context == Bytes(1000));
}

TEST_CASE("a machine file can name its memory modules") {
  const Machine machine = parse_machine(
      R"({"format": "offsim-machine", "version": 1, "base": "t4", "ram_bytes_per_s": "ddr4-3200x4", "cpu_cores": 6})",
      "m.json");
  CHECK_THAT(describe_cpu(machine), Catch::EndsWith("(ddr4-3200x4), with 6 cores."));
}

}  // namespace offsim
