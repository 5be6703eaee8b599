#include <algorithm>

#include "offsim/core/timeline_builder.hpp"
#include "offsim/notebooks_export/traces/trace_layout.hpp"
#include "offsim/profiler/complete.hpp"
#include "offsim/profiler/run_file.hpp"
#include "offsim/profiler/summary.hpp"
#include "support/catch.hpp"

namespace offsim::recorded {
namespace {

// Written from docs/file-formats.md. The second kernel starts 1 ns before the first ends, as on a B200.
const std::string kRun =
    R"({"format":"offsim-run","version":1,"source":"recorded on a GPU","command":["app","\"x\""],)"
    R"("libraries":[],"exit_status":0,"dropped_records":0,"untimed_records":0,"problems":[],"notes":[],)"
    R"("names":["b","a","cudaMemcpyAsync","gemm","cudaStreamSynchronize"],
"threads":[
[10,11,-1]],
"streams":[
[10,0,7,-1],
[10,0,13,-1],
[10,-1,21,-1]],
"ranges":[
[0,20,0,0,-1,"nested","annotation"],
[20,10,0,1,-1,"nested","annotation"],
[30,300,0,0,-1,"nested","annotation"]],
"calls":[
[1,4,0,2,0,0],
[40,260,0,4,2,0]],
"kernels":[
[100,50,0,-1,1,3,132,1,1,256,1,1,32],
[149,11,0,-1,2,3,132,1,1,256,1,1,32],
[170,7,0,-1,-1,3,1,1,1,1,1,1,16]],
"copies":[
[10,90,1,0,0,5000000000,"h2d","pinned","device",1,-1,-1],
[200,30,0,-1,2,64,"d2h","device","pageable",1,-1,-1],
[230,5,0,-1,2,1000,"d2d","device","device",1,-1,-1]],
"fills":[
[240,10,0,-1,-1,8]],
"events":[
[1,-1]],
"syncs":[
[41,258,"host_stream",1,0,0,-1]],
"gpus":[
[0,"A GPU",1000]],
"levels":[
[5,1,64]]}
)";

std::string edited(std::string_view from, std::string_view to) {
  return std::string(kRun).replace(kRun.find(from), from.size(), to);
}

TEST_CASE("a run file is written back exactly as it was read") {
  CHECK(format_run(parse_run(kRun, "run.json")) == kRun);
}

TEST_CASE("a run file may gain keys and columns without a new version") {
  CHECK(format_run(parse_run(edited("\"names\"", "\"later\":{},\"names\""), "run.json")) == kRun);
  CHECK(format_run(parse_run(edited("[10,11,-1]", "[10,11,-1,\"main\"]"), "run.json")) == kRun);
  CHECK(format_run(parse_run(edited("[10,11,-1]", "[10,11]"), "run.json")) == kRun);
}

TEST_CASE("a bad run file is refused with the place of the mistake") {
  const auto refuses = [](std::string_view from, std::string_view to, const std::string& message) {
    CHECK_THROWS_WITH(parse_run(edited(from, to), "run.json"), Says(message));
  };
  refuses("offsim-run", "offsim-workload", "format is \"offsim-workload\"");
  refuses("\"version\":1", "\"version\":2", "version 2 is newer");
  refuses("\"fills\"", "\"other\"", "lacks \"fills\"");
  refuses("[10,11,-1]", "[10]", "run.json: threads[0] has too few columns");
  refuses("[100,50,0", "[100,50,3", "kernels[0][2] is 3");
  refuses("[100,50,0", "[100,50,-1", "kernels[0][2] is -1");
  refuses("[100,50", "[100,-50", "kernels[0][1] is -50");
  refuses("[100,50", "[100,9223372036854775800", "kernels[0][1] is 9223372036854775800");
  refuses("\"h2d\"", "\"up\"", "copies[0][6] is \"up\"; expected one of");
  refuses("64]]}", "", "not valid JSON");
}

TEST_CASE("the summary adds up the run, and each layer over all its ranges") {
  const Summary summary = summarize(parse_run(kRun, "run.json"));
  CHECK(summary.kernels == 3);
  CHECK(summary.kernel_time == Nanoseconds(50 + 11 + 7));
  CHECK(summary.h2d_bytes == Bytes(5'000'000'000));
  CHECK(summary.d2h_bytes == Bytes(64));
  CHECK(summary.streams == 2);
  CHECK(summary.span == Nanoseconds(250 - 10));
  REQUIRE(summary.layers.size() == 3);
  CHECK(summary.layers[0].name.value() == "b");
  CHECK(summary.layers[0].kernel_time == Nanoseconds(11));
  CHECK(summary.layers[0].h2d_time == Nanoseconds(90));
  CHECK(summary.layers[0].d2h_time == Nanoseconds(30));
  CHECK(summary.layers[1].name.value() == "a");
  CHECK(summary.layers[1].kernel_time == Nanoseconds(50));
  CHECK_FALSE(summary.layers[2].name.has_value());
  CHECK(summary.layers[2].kernels == 1);
}

TEST_CASE("a traced timeline is written only once it is completed, in order and with its layers") {
  TimelineBuilder builder;
  const TrackId host = builder.add_track(TrackKind::Host, "host");
  const TrackId stream = builder.add_track(TrackKind::Stream, "copy");
  builder.open({{host, SpanKind::Module}, "block", Nanoseconds(10)});
  for (const std::int64_t start : {50, 30}) {
    builder.add_call(host, SpanKind::Upload, Nanoseconds(70 - start), Nanoseconds(71 - start));
    builder.add({{stream, SpanKind::Upload}, "weight", Nanoseconds(start + 20), Nanoseconds(start + 25)});
  }
  builder.close(host, Nanoseconds(30));
  CHECK_THROWS_AS(format_run(builder.timeline), std::logic_error);

  const Timeline run = parse_run(format_run(completed(builder.timeline)), "run.json");
  REQUIRE(run.copies.size() == 2);
  CHECK(run.copies[0].start == Nanoseconds(40));
  CHECK(run.calls[run.copies[0].call].start == Nanoseconds(30));
  CHECK_FALSE(run.copies[0].layer.valid());
  REQUIRE(run.copies[1].layer.valid());
  CHECK(run.names[run.ranges[run.copies[1].layer].name] == "block");
}

TEST_CASE("the layout nests calls in ranges, and gives an overlapping kernel a track of its own") {
  const Timeline timeline = parse_run(kRun, "run.json");
  const TraceLayout layout(timeline);
  const auto span = [&](std::string_view name) {
    const auto found = std::ranges::find(layout.rows, name, &Span::name);
    REQUIRE(found != layout.rows.end());
    return *found;
  };
  CHECK(layout.rows.size() - std::ranges::count(layout.rows, SpanKind::Stall, &Span::kind) ==
        3 + 2 + 3 + 3 + 1);
  CHECK(span("cudaStreamSynchronize").kind == SpanKind::Wait);
  CHECK(span("cudaStreamSynchronize").track == span("b").track);
  CHECK(span("upload").bytes == Bytes(5'000'000'000));
  std::vector<std::string> tracks;
  for (const Span& kernel : layout.rows) {
    if (kernel.name == "gemm") tracks.push_back(layout.tracks[kernel.track].name);
  }
  const std::string stream = "process 10 GPU 0 stream 7";
  CHECK(tracks == std::vector<std::string>{stream, stream + " (overlap 1)", stream});
}

}  // namespace
}  // namespace offsim::recorded
