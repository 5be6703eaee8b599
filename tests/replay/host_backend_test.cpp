#include "offsim/replay/host/host_backend.hpp"

#include <vector>

#include "contract.hpp"
#include "fixtures.hpp"
#include "offsim/replay/host/slowed_machine.hpp"
#include "support/catch.hpp"

namespace offsim {
namespace {

constexpr host::Rates kRates{.copy_rate = 4e9,
                             .weight_rate = 2e9,
                             .product_cost = 1e-6,
                             .weight_cost = 1e-7,
                             .kernel_cost = 1e-7,
                             .enqueue_cost = 1e-7,
                             .wake_cost = 5e-5};

}  // namespace

TEST_CASE("the host back end keeps the contract") {
  const auto backend = make_host_backend();
  check_device_contract(*backend, preset("ideal"));
  check_replay_contract(*backend, preset("ideal"));
}

TEST_CASE("uploads on two streams share one paced engine") {
  const Workload workload = equal_blocks(4, "100kB", 0);
  const auto backend = make_host_backend();
  const double rate = backend->prepare(workload, preset("ideal")).machine.pinned_upload_rate.value;
  constexpr Bytes kEach{100'000};
  std::vector<std::byte> memory(3 * kEach.count());

  backend->begin_run(3);
  const DeviceEvent start = backend->create_event(true);
  const DeviceEvent end = backend->create_event(true);
  backend->record(start, kComputeStream);
  for (const int stream : {1, 2}) {
    backend->copy({Direction::Upload, &memory[stream * kEach.count()], memory.data(), kEach},
                  StreamId(stream));
  }
  for (const int stream : {1, 2}) backend->host_wait(StreamId(stream));
  backend->record(end, kComputeStream);
  // A lower bound only, which no load on this computer can break.
  CHECK(backend->elapsed(start, end) >= from_seconds(kEach.real() / rate) * 2);
}

TEST_CASE("a pageable copy is complete when the call returns") {
  const Workload workload = equal_blocks(4, "100kB", 0);
  const auto backend = make_host_backend();
  backend->prepare(workload, preset("ideal"));
  backend->begin_run(2);
  const std::vector<std::byte> from(100'000, std::byte{7});
  std::vector<std::byte> to(from.size());
  backend->copy({Direction::Upload, to.data(), from.data(), Bytes(100'000), false}, StreamId(1));
  CHECK(to == from);
}

TEST_CASE("stretching keeps the target's ratio of compute to copy") {
  // On `ideal`, 10 MB cross the link in 1 ms.
  const double compute_ms = GENERATE(0.1, 1.0, 10.0);
  const host::SlowedMachine slowed =
      host::slow_down(equal_blocks(8, "10MB", compute_ms), preset("ideal"), kRates);
  const double copy_seconds = 10e6 / slowed.model.machine.pinned_upload_rate.value;
  CHECK(to_seconds(slowed.model.kernel_times[0]) / copy_seconds == Approx(compute_ms).epsilon(0.001));
  CHECK(slowed.model.machine.pinned_upload_rate.value <= kRates.copy_rate / 4);
}

TEST_CASE("a slowed machine says that it gives no GPU result") {
  CHECK_THAT(host::slow_down(equal_blocks(2, "1MB", 1), preset("ideal"), kRates).model.notes.back(),
             Says("not a GPU result"));
}

TEST_CASE("a kernel that takes no time on the target is predicted to take the time of its reading") {
  const host::SlowedMachine slowed = host::slow_down(equal_blocks(8, "10MB", 0), preset("ideal"), kRates);
  CHECK(slowed.activation_products[KernelId(0)] == 0);
  CHECK(to_seconds(slowed.model.kernel_times[0]) == Approx(10e6 / 2e9 + 2e-7));
}

}  // namespace offsim
