#include "offsim/profiler/assemble.hpp"
#include "offsim/profiler/run_file.hpp"
#include "support/catch.hpp"

namespace offsim::recorded {
namespace {

using journal::Nvtx;

struct JournalBuilder {
  std::string bytes{journal::kMagic};
  std::uint32_t correlation = 0;

  explicit JournalBuilder(std::int64_t process = 100) {
    journal::append(bytes, journal::Begin{process});
    journal::append(bytes, journal::Name{0}, "name");
  }

  void nvtx(Nvtx::Action action, std::int64_t time, std::string_view message = "",
            std::string_view domain = "") {
    journal::append(bytes, Nvtx{time, 0, 1, action, static_cast<std::uint16_t>(domain.size())}, domain,
                    message);
  }

  // The kernel runs long after its call, when other ranges are open.
  void launch(std::int64_t time, std::uint32_t thread = 1) {
    journal::append(bytes, journal::Call{time, time + 1, 0, thread, ++correlation, 0});
    journal::append(bytes, journal::Kernel{{time + 1000, time + 1001, 0, 1, 7, correlation}});
  }

  journal::Journal finish() {
    journal::append(bytes, journal::End{1});
    return journal::parse_journal(bytes, "test");
  }
};

std::vector<std::string> layers_of_kernels(const Timeline& run) {
  std::vector<std::string> layers;
  layers.reserve(run.kernels.size());
  for (const Kernel& kernel : run.kernels)
    layers.push_back(kernel.layer.valid() ? run.names[run.ranges[kernel.layer].name] : "-");
  return layers;
}

TEST_CASE("a kernel belongs to the innermost range that was open on the thread that launched it") {
  JournalBuilder process;
  process.launch(5);
  process.nvtx(Nvtx::Push, 10, "outer");
  process.nvtx(Nvtx::Push, 10, "inner");
  process.launch(20);
  process.launch(22, 2);
  process.nvtx(Nvtx::Pop, 30);
  process.nvtx(Nvtx::Start, 31, "not nested");
  process.launch(35);
  process.nvtx(Nvtx::Pop, 40);
  process.launch(45);
  process.nvtx(Nvtx::Push, 900, "open while they run");
  CHECK(layers_of_kernels(assemble_run({process.finish()})) ==
        std::vector<std::string>{"-", "inner", "-", "outer", "-"});
}

TEST_CASE("a library's range names the layer only outside the program's own ranges") {
  JournalBuilder process;
  process.nvtx(Nvtx::Push, 10, "blocks.0");
  process.nvtx(Nvtx::Push, 11, "cub::Reduce", "CCCL");
  process.launch(12);
  process.nvtx(Nvtx::Pop, 20);
  process.launch(22);
  process.nvtx(Nvtx::Pop, 30, "", "CCCL");
  CHECK(layers_of_kernels(assemble_run({process.finish()})) ==
        std::vector<std::string>{"blocks.0", "cub::Reduce"});
}

TEST_CASE("processes that use the same ids are kept apart") {
  JournalBuilder late(100);
  late.nvtx(Nvtx::Push, 50, "late");
  late.launch(60);
  JournalBuilder early(200);
  early.nvtx(Nvtx::Push, 10, "early");
  early.launch(55);
  const Timeline run = assemble_run({late.finish(), early.finish()});
  CHECK(layers_of_kernels(run) == std::vector<std::string>{"early", "late"});
  CHECK(run.streams[run.kernels[0].stream].process == 200);
  CHECK(run.streams[run.kernels[1].stream].process == 100);
  CHECK(run.kernels[1].start == Nanoseconds(1050));
}

TEST_CASE("a journal cut at any byte gives the whole records before the cut, and says it is incomplete") {
  JournalBuilder process;
  process.nvtx(Nvtx::Push, 10, "layer");
  process.launch(20);
  const std::size_t first_kernel_end = process.bytes.size();
  process.launch(30);
  const std::size_t second_kernel_end = process.bytes.size();
  CHECK(assemble_run({process.finish()}).is_complete());
  for (std::size_t size = 0; size < process.bytes.size(); ++size) {
    const Timeline run = assemble_run({journal::parse_journal(process.bytes.substr(0, size), "test")});
    const std::size_t kernels = size >= second_kernel_end ? 2 : size >= first_kernel_end ? 1 : 0;
    REQUIRE(layers_of_kernels(run) == std::vector<std::string>(kernels, "layer"));
    REQUIRE_FALSE(run.is_complete());
  }
}

TEST_CASE("a journal with any one byte damaged still gives a run file that can be read") {
  JournalBuilder process;
  process.nvtx(Nvtx::Push, 10, "layer");
  process.launch(20);
  journal::append(process.bytes, journal::Copy{{30, 40, 0, 1, 7, 1}, 64, 1});
  journal::append(process.bytes, journal::Sync{50, 60});
  for (std::size_t at = journal::kMagic.size(); at < process.bytes.size(); ++at) {
    std::string damaged = process.bytes;
    damaged[at] = '\xff';
    REQUIRE_NOTHROW(parse_run(format_run(assemble_run({journal::parse_journal(damaged, "test")})), "test"));
  }
}

TEST_CASE("a file that is not a journal is refused by name") {
  CHECK_THROWS_WITH(journal::parse_journal("{\"format\":", "a.journal"), Says("a.journal: not a journal"));
}

}  // namespace
}  // namespace offsim::recorded
