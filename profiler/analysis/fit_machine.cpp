#include "offsim/profiler/analysis/fit_machine.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "offsim/profiler/analysis/dependencies.hpp"
#include "offsim/profiler/analysis/latencies.hpp"

namespace offsim::recorded {
namespace {

// A measured figure's range leaves out this share of the samples at each end.
constexpr double kTailShare = 0.1;
// A longer pause between two launches is other work than dispatching a kernel.
constexpr Nanoseconds kLongestDispatch{1'000'000};
// Host costs vary from call to call, so a few calls say little.
constexpr std::size_t kFewestHostSamples = 10;

Figure measured_figure(const std::vector<double>& samples, bool is_rate, std::string_view what) {
  const double low = *quantile(samples, kTailShare);
  const double high = *quantile(samples, 1 - kTailShare);
  return {*quantile(samples, 0.5), is_rate ? low : high, is_rate ? high : low, Basis::Measured,
          fmt::format("the median of {} {} in the trace", samples.size(), what)};
}

void fit_link(const Activity& activity, Machine& machine) {
  std::vector<double> tiny;
  for (const Operation& copy : activity.operations()) {
    if (copy.kind == SpanKind::Upload && copy.bytes > Bytes(0) && copy.bytes <= kTinyCopy) {
      tiny.push_back(to_seconds(copy.duration()));
    }
  }
  if (!tiny.empty()) machine.copy_latency = measured_figure(tiny, false, "uploads of up to 4 KiB");

  const auto fit_rate = [&](Figure& rate, SpanKind kind, Memory memory) {
    std::vector<double> rates;
    for (const Operation& copy : activity.operations()) {
      if (copy.kind == kind && copy.host_memory == memory && copy.bytes >= kLargeCopy &&
          copy.end > copy.start) {
        rates.push_back(copy.bytes.real() / to_seconds(copy.duration()));
      }
    }
    if (!rates.empty()) rate = measured_figure(rates, true, "copies of 1 MiB and more");
    return !rates.empty();
  };
  const auto fit_both = [&](Figure& up, Figure& down, Memory memory) {
    const bool has_up = fit_rate(up, SpanKind::Upload, memory);
    const bool has_down = fit_rate(down, SpanKind::Download, memory);
    if (has_up != has_down) {
      Figure& other = has_up ? down : up;
      other = has_up ? up : down;
      other.basis = Basis::Assumed;
      other.source = "the rate that the trace shows in the other direction";
    }
    return has_up || has_down;
  };
  const bool has_pinned = fit_both(machine.pinned_upload_rate, machine.pinned_download_rate, Memory::Pinned);
  if (fit_both(machine.pageable_upload_rate, machine.pageable_download_rate, Memory::Pageable) || !has_pinned)
    return;
  for (Figure* rate : {&machine.pageable_upload_rate, &machine.pageable_download_rate}) {
    for (double* value : {&rate->value, &rate->slow, &rate->fast}) {
      *value = std::min(*value, machine.pinned_upload_rate.value);
    }
  }
}

// The machine's costs include the framework's dispatch, so they are the time from one issuing call to the
// next.
void fit_host(const Activity& activity, Machine& machine) {
  const Timeline& run = activity.run();
  struct Issued {
    Nanoseconds time;
    SpanKind kind;
  };
  Table<ThreadId, std::optional<Issued>> latest(run.threads.size());
  std::vector<double> launches, copies;
  const Dependencies dependencies = find_dependencies(activity, UnknownWaits::GuessFromCalls);
  for (const HostStep& step : dependencies.steps) {
    const Call& call = run.calls[step.call];
    std::optional<Issued>& before = latest[call.thread];
    if (step.wait != WaitKind::None || step.poll.awaited.valid()) before.reset();
    if (step.wait != WaitKind::None || step.first == step.end) continue;
    const Operation& work = activity[step.first];
    const SpanKind kind = work.in_graph         ? SpanKind::Call
                          : work.crosses_link() ? SpanKind::Upload
                                                : SpanKind::Kernel;
    if (before && before->kind == kind && kind != SpanKind::Call &&
        call.end - before->time <= kLongestDispatch) {
      (kind == SpanKind::Kernel ? launches : copies).push_back(to_seconds(call.end - before->time));
    }
    before = {call.end, kind};
  }
  if (launches.size() >= kFewestHostSamples) {
    double mean = 0;
    for (const double seconds : launches) mean += seconds / static_cast<double>(launches.size());
    // Most launches come at the median's pace. The mean also holds the Python between layers, as a pass does.
    machine.launch_cost = {
        mean, mean, std::min(mean, *quantile(launches, 0.5)), Basis::Measured,
        fmt::format("the mean spacing of {} launches in the trace, under the profiler", launches.size())};
  }
  if (copies.size() >= kFewestHostSamples)
    machine.copy_call_cost = measured_figure(copies, false, "spacings of copy calls");
  if (const Latencies latencies(activity); latencies.saw_wake()) {
    machine.sync_cost =
        exact(to_seconds(latencies.wake()), Basis::Measured,
              "the median time from the end of awaited work to the call's return in the trace");
  }
}

}  // namespace

std::string gpu_name(const Timeline& run) {
  const auto named = std::ranges::find_if(run.gpus, [](const Gpu& gpu) { return !gpu.name.empty(); });
  return named == run.gpus.end() ? "" : named->name;
}

bool is_fitted(const Figure& figure) {
  return figure.basis == Basis::Measured && mentions(figure.source, "in the trace");
}

Machine fit_machine(const Activity& activity, Machine base) {
  const Timeline& run = activity.run();
  const std::string gpu = gpu_name(run);
  base.description =
      fmt::format("fitted from a trace; figures that it does not show are those of {}", base.name);
  base.name = gpu.empty() ? "the trace's GPU" : gpu;
  if (!run.gpus.empty() && run.gpus.front().memory > Bytes(0)) base.device_memory = run.gpus.front().memory;
  fit_link(activity, base);
  fit_host(activity, base);
  return base;
}

}  // namespace offsim::recorded
