#include "offsim/workloads/machine.hpp"

#include <fmt/format.h>

#include <cmath>

#include "offsim/workloads/kernel_cost.hpp"
#include "offsim/workloads/machines/host_class.hpp"
#include "support/catch.hpp"

using namespace offsim;

namespace {

Machine file_with(const std::string& fields) {
  return parse_machine(R"({"format": "offsim-machine", "version": 1, )" + fields + "}", "m.json");
}

}  // namespace

TEST_CASE("a GPU's name may be typed as its maker prints it") {
  CHECK(preset("NVIDIA GeForce RTX 4090").name == "rtx-4090");
  CHECK(preset("Tesla T4").name == "t4");
  CHECK_THROWS_WITH(preset("rtx-409"), Says("did you mean rtx-4090?"));
  CHECK(file_with(R"("base": "Tesla T4")").description == "Tesla T4");
  CHECK_THROWS_WITH(file_with(R"("base": "rtx-409")"), Says("m.json") && Says("did you mean rtx-4090?"));
}

TEST_CASE("a link may be typed as a datasheet prints it") {
  for (const char* link : {"PCIe 4.0 x8", "PCIe Gen4 x8", "12.25GB/s"}) {
    Machine machine = preset("h100");
    set_link(machine, link);
    CHECK(machine.pinned_upload_rate.value == Approx(24.5e9 / 2));
  }
}

TEST_CASE("every preset survives a machine file, and each of its figures lies within its range") {
  for (const std::string& name : preset_names()) {
    const Machine machine = preset(name);
    CHECK(machine_to_json(parse_machine(machine_to_json(machine), "m.json")) == machine_to_json(machine));
    for (const NamedFigure& named : named_figures()) {
      const Figure& figure = machine.*named.member;
      INFO(name << " " << named.key);
      const bool is_rate = named.key.ends_with("per_s") || named.key.ends_with("_share");
      CHECK((is_rate ? figure.slow : figure.fast) <= figure.value);
      CHECK(figure.value <= (is_rate ? figure.fast : figure.slow));
      if (figure.value > 0 && figure.basis != Basis::Given) CHECK_FALSE(figure.source.empty());
    }
  }
}

TEST_CASE("the slower of the host and the link sets the pace of a pageable copy") {
  const auto rate_on = [](const char* link) {
    Machine gpu = preset("rtx-4090");
    set_link(gpu, link);
    return gpu.pageable_upload_rate.value;
  };
  const double staging = rate_on("100000GB/s");
  CHECK(rate_on("24.5GB/s") == Approx(preset("rtx-4090").pageable_upload_rate.value));
  CHECK(rate_on(fmt::format("{:.0f}MB/s", staging / 1e6).c_str()) ==
        Approx(staging / std::sqrt(2)).epsilon(1e-3));
  CHECK(rate_on("1GB/s") == Approx(0.995e9).margin(0.005e9));
}

TEST_CASE("published pageable rates lie in the range of their host class and link") {
  struct Report {
    const char* link;
    HostClass host;
    double upload;
  };
  // An RTX 3060, a Blackwell workstation, DisTorch's two desktops, dask-cuda's typical server, and
  // tests/data/h100 and h200.
  for (const Report& report :
       {Report{"pcie4", HostClass::Desktop, 14.8e9}, Report{"pcie5", HostClass::Desktop, 24.7e9},
        Report{"pcie3x8", HostClass::Desktop, 5.55e9}, Report{"pcie4", HostClass::Desktop, 18.9e9},
        Report{"pcie3", HostClass::Server, 5e9}, Report{"pcie5", HostClass::Server, 7.1e9},
        Report{"pcie5", HostClass::Server, 4.8e9}}) {
    Machine machine = preset(std::string_view(report.link) == "pcie5" ? "h100" : "a100");
    set_host(machine, report.host);
    set_link(machine, report.link);
    INFO(report.link << " " << report.upload);
    CHECK(machine.pageable_upload_rate.slow < report.upload);
    CHECK(report.upload < machine.pageable_upload_rate.fast);
  }
}

TEST_CASE("a GeForce card's range reaches a typical server until its host is named") {
  const Machine unknown = preset("rtx-5090");
  const Machine desktop = file_with(R"("base": "rtx-5090", "host": "desktop")");
  const Machine server = file_with(R"("base": "rtx-5090", "host": "server")");
  CHECK(desktop.first_touch_rate.value == unknown.first_touch_rate.value);
  CHECK(desktop.first_touch_rate.slow > unknown.first_touch_rate.slow);
  CHECK(unknown.first_touch_rate.slow < server.first_touch_rate.value);
  CHECK(server.pageable_upload_rate.value == preset("h100").pageable_upload_rate.value);
  CHECK(server.matmul_rate.value == unknown.matmul_rate.value);
  CHECK(file_with(R"("base": "gh200", "host": "server")").pageable_upload_rate.value == 100e9);
  CHECK_THROWS_WITH(file_with(R"("base": "t4", "host": "laptop")"), Says("write desktop or server"));
}

TEST_CASE("a link caps a given pageable rate, and on the ideal machine sets it") {
  Machine gpu = file_with(R"("base": "rtx-4090", "pageable_upload_bytes_per_s": "9GB/s")");
  set_link(gpu, "100GB/s");
  CHECK(gpu.pageable_upload_rate.value == 9e9);
  set_link(gpu, "2GB/s");
  CHECK(gpu.pageable_upload_rate.value == 2e9);

  Machine ideal = preset("ideal");
  set_link(ideal, "100GB/s");
  CHECK(ideal.pageable_download_rate.value == 100e9);
  set_link(ideal, "pcie4x8");
  CHECK(ideal.pageable_upload_rate.value == preset("rtx-4090").pinned_upload_rate.value / 2);
  CHECK_FALSE(has_range(ideal));
  CHECK_THROWS_WITH(set_link(ideal, "pcie4x3"), Says("--link is \"pcie4x3\""));
}

TEST_CASE("a machine file changes its base, and takes units") {
  const Machine machine = file_with(
      R"("base": "t4", "pinned_upload_bytes_per_s": "6GB/s", "launch_s": "7us", "ram_bytes": "1GiB")");
  CHECK(machine.pinned_upload_rate.value == 6e9);
  CHECK(machine.launch_cost.value == Approx(7e-6));
  CHECK(machine.ram == kGiB);
  CHECK(machine.matmul_rate.value == preset("t4").matmul_rate.value);
}

TEST_CASE("a misspelt or missing figure is an error") {
  CHECK_THROWS_WITH(file_with(R"("base": "t4", "lanch_s": 1)"),
                    Says("m.json") && Says("did you mean launch_s?"));
  CHECK_THROWS_WITH(file_with(R"("launch_s": 1)"), Says("lacks \"matmul_flops_per_s\""));
}

TEST_CASE("a kernel takes its measured time, else the longer of arithmetic and memory traffic") {
  Machine ideal = preset("ideal");  // 100 TFLOP/s and 1 TB/s
  Kernel kernel{
      .kind = KernelKind::Matmul, .dtype = "bfloat16", .flops = 200'000'000, .bytes = Bytes(1'000'000)};
  CHECK(kernel_time(kernel, ideal) == Nanoseconds(2000));
  kernel.bytes = Bytes(5'000'000);
  CHECK(kernel_time(kernel, ideal) == Nanoseconds(5000));
  kernel.measured = Nanoseconds(7);
  ideal.compute_scale.value = 2;
  CHECK(kernel_time(kernel, ideal) == Nanoseconds(14));
}
