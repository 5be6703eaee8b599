"""`show` and `calibrate --from` on a trace, and other schedules on its layers."""

import json

import pytest

from command_line import result, run
from hand_traces import COPY, MB, SHARED, Trace, needs_shared_traces, prefetch, serial_offload

IDEAL = ("--gpu", "ideal", "--link", "10GB/s")
FASTVIDEO = SHARED / "nsys_fastvideo_offload.sqlite.gz"


def near(seconds):
    return pytest.approx(seconds, abs=2e-5)  # module ranges take microseconds


def advice_of(shown):
    return " ".join(shown["advice"])


def test_advice_is_wrapped_like_other_text(tmp_path):
    trace = serial_offload().save(tmp_path)
    advice = run("show", trace).stdout.partition("\nAdvice\n")[2]
    assert max(map(len, advice.splitlines())) <= 110
    assert advice.split() == " ".join(f"- {each}" for each in result("show", trace)["advice"]).split()


def test_uploads_in_the_compute_stream_are_all_exposed(tmp_path):
    shown = result("show", serial_offload().save(tmp_path))
    order = [(row["name"], row["depth"], row["h2d_bytes"], row["kernel_s"]) for row in shown["layer_order"]]
    assert order == [("Model_0", 0, 400 * MB, 0.016)] + [(f"Block_{i}", 1, 100 * MB, 0.004) for i in range(4)]
    assert (shown["hidden_copy_s"], shown["exposed_copy_s"]) == (0, 0.04)
    assert (shown["critical_path"]["uploads_s"], shown["critical_path"]["kernels_s"]) == (0.04, 0.016)
    assert "share the compute stream" in advice_of(shown)
    assert "hide up to 16.0 ms" in advice_of(shown)


def test_advice_offers_to_hide_no_more_than_the_uploads_take(tmp_path):
    trace = Trace()
    trace.upload(100 * MB, 10)
    trace.kernel(50)
    trace.download(100 * MB, 20)
    assert "hide up to 10.0 ms of their 10.0 ms" in advice_of(result("show", trace.save(tmp_path)))


@pytest.mark.parametrize("sync_records", [True, False])
def test_of_a_prefetch_only_the_first_upload_is_on_the_critical_path(tmp_path, sync_records):
    shown = result("show", prefetch(sync_records).save(tmp_path))
    assert (shown["hidden_copy_s"], shown["exposed_copy_s"]) == (0.03, 0.01)
    assert (shown["critical_path"]["uploads_s"], shown["critical_path"]["kernels_s"]) == (0.01, 0.08)
    assert "share the compute stream" not in advice_of(shown)
    assert "bound by compute" in advice_of(shown)


def test_bandwidth_and_host_syncs_are_told_apart_by_kind(tmp_path):
    trace = Trace()
    trace.upload(100 * MB, 5, COPY)
    trace.sync_stream(COPY)
    trace.upload(40 * MB, 10, memory="Pageable")
    trace.work(30)
    trace.kernel(3)
    trace.download(4 * MB, 2)
    shown = result("show", trace.save(tmp_path))
    rates = {(row["direction"], row["memory"]): row["bytes_per_s"] for row in shown["bandwidth"]}
    assert rates == {("upload", "pinned"): 20e9, ("upload", "pageable"): 4e9, ("download", "pageable"): 2e9}
    syncs = [(row["call"], row["count"], row["time_s"]) for row in shown["host_syncs"]]
    assert syncs == [("cudaMemcpyAsync", 2, 0.015), ("cudaStreamSynchronize", 1, 0.005)]
    assert shown["critical_path"]["host_s"] == 0.03
    assert "idle for 60%" in shown["advice"][0]
    assert "pageable memory, which reaches 4.0 GB/s" in advice_of(shown)


def test_names_from_a_trace_cannot_steer_the_terminal(tmp_path):
    trace = Trace(gpu="GPU\x1b[2J")
    with trace.module("Block\x1b[31m"):
        trace.kernel(1, name="a\x1b]0;" + "é" * 80)
    path = trace.save(tmp_path)
    for command in (("show", path), ("calibrate", "--from", path), ("simulate", path, "-s", "as-recorded")):
        done = run(*command)
        assert done.returncode == 0
        assert "\x1b" not in done.stdout + done.stderr


def test_a_fitted_machine_has_the_rates_of_the_trace_and_predicts_with_them(tmp_path, table):
    trace = Trace()
    for duration in (4, 5, 50):
        trace.upload(100 * MB, duration)
    trace.upload(40 * MB, 10, memory="Pageable")
    for _ in range(20):
        trace.work(0.012)
        trace.kernel(0.001)
    machine = tmp_path / "machine.json"
    fitted = result("calibrate", "--from", trace.save(tmp_path), "-o", machine)
    assert fitted["fitted"] == ["pinned_upload_bytes_per_s", "pageable_upload_bytes_per_s", "launch_s"]
    figures = json.loads(machine.read_text())
    assert [figures[key]["value"] for key in fitted["fitted"]] == pytest.approx([20e9, 4e9, 12e-6])
    assert "a100" in figures["description"]
    used = result("simulate", table, "-s", "resident", "--machine", machine)["machine"]
    assert (used["link_bytes_per_s"], used["device_memory_bytes"]) == (20e9, 40 * 10**9)


def test_a_trace_without_large_copies_does_not_claim_a_link_rate(tmp_path):
    trace = Trace()
    trace.kernel(1)
    done = run("calibrate", "--from", trace.save(tmp_path), "-o", tmp_path / "machine.json")
    assert "not measured" in done.stderr
    assert (
        json.loads((tmp_path / "machine.json").read_text())["pinned_upload_bytes_per_s"]["basis"]
        != "measured"
    )


def test_other_schedules_run_on_the_layers_and_uploads_of_a_trace(tmp_path):
    path = serial_offload(passes=2).save(tmp_path)
    resident = result("simulate", path, "-s", "resident", *IDEAL)
    assert [each["time_s"] for each in resident["passes"]] == [0.016, 0.016]
    assert resident["peak_device_bytes"] == 400 * MB
    ahead = result("simulate", path, "-s", "prefetch:group=1,depth=1,wrap=false", "--steps", 1, *IDEAL)
    assert ahead["total_s"] == near(4 * 0.01 + 0.004)


def test_without_a_gpu_option_the_machine_is_the_one_in_the_trace(tmp_path):
    machine = result("sweep", serial_offload().save(tmp_path), "-s", "resident")["machine"]
    assert (machine["name"], machine["link_bytes_per_s"]) == ("NVIDIA A100-SXM4-40GB", 10e9)


@pytest.mark.parametrize("sync_records", [True, False])
def test_a_prefetched_upload_belongs_to_the_layer_that_waits_for_it(tmp_path, sync_records):
    path = prefetch(sync_records, sizes=(10, 20, 30, 40)).save(tmp_path)
    found = result("simulate", path, "-s", "prefetch:group=1,depth=1,wrap=false", *IDEAL)
    assert found["passes"][0]["h2d_bytes"] == 100 * MB
    assert found["total_s"] == near(0.001 + 4 * 0.02)  # only the first layer's 10 MB are exposed


def test_a_model_beside_the_trace_gives_the_sizes_and_the_trace_the_times(tmp_path, table):
    trace = Trace()
    for index in range(4):
        with trace.module(f"blocks.{index}"):
            trace.kernel(index + 1)
    path = trace.save(tmp_path)
    assert "--model" in run("simulate", path, "-s", "resident").stderr
    found = result("simulate", path, "--model", table, "-s", "resident", *IDEAL)
    assert (found["total_s"], found["peak_device_bytes"]) == (near(0.01), 40 * MB)
    other = run("simulate", path, "--model", "two-block", "-s", "resident")
    assert other.returncode == 2
    assert "the same model" in other.stderr


def test_a_trace_without_ranges_is_diagnosed_but_takes_no_other_schedule(tmp_path):
    trace = Trace()
    trace.kernel(1)
    path = trace.save(tmp_path)
    assert "layer order is unknown" in run("show", path).stdout
    done = run("simulate", path, "-s", "resident")
    assert done.returncode == 2
    assert "no module or NVTX range" in done.stderr


@needs_shared_traces
def test_a_real_offload_trace_is_diagnosed_and_fitted_as_its_manifest_says():
    shown = result("show", FASTVIDEO)
    pinned = next(
        row for row in shown["bandwidth"] if (row["direction"], row["memory"]) == ("upload", "pinned")
    )
    assert (pinned["count"], pinned["bytes"], pinned["time_s"]) == (446, 50950504448, 1.841627438)
    assert shown["hidden_copy_s"] == 0
    assert "share the compute stream" in advice_of(shown)
    parts = [time for key, time in shown["critical_path"].items() if key != "items"]
    assert sum(parts) == pytest.approx(0.969447605)
    machine = result("calibrate", "--from", FASTVIDEO)["machine"]
    assert machine["pinned_upload_bytes_per_s"]["value"] == pytest.approx(27.67e9, rel=1e-3)


@needs_shared_traces
def test_the_layer_order_of_a_real_model_is_its_own():
    order = result("show", SHARED / "tl_h100_bert.json.gz")["layer_order"]
    names = [row["name"] for row in order if row["name"].startswith(("BertEmbeddings", "BertLayer"))]
    assert names == ["BertEmbeddings_0", *(f"BertLayer_{index}" for index in range(4))]


def test_a_replays_file_counts_what_was_measured_and_not_its_prediction_too(table, tmp_path):
    path = tmp_path / "run.json"
    options = "-s", "prefetch:depth=0", "--gpu", "ideal", "--link", "1GB/s", "--steps", 2, "-o", path
    result("replay", table, *options, "--scale", 0.01, "--repeats", 1)
    shown = result("show", path)
    # An embedding without weights and four blocks, in each of two passes.
    assert (shown["kernels"], shown["copies"], len(shown["step_times"])) == (10, 8, 2)
    compared = {each["metric"]: each["new"] for each in result("compare", path, path)["findings"]}
    assert (compared["kernels"], compared["h2d_copies"]) == (10, 8)
    imported = result("import", path, "-o", copy := tmp_path / "copy.json")
    assert (imported["kernels"], imported["copies"]) == (10, 8)
    assert len(json.loads(copy.read_text())["kernels"]) == 20  # the file keeps both
    assert result("simulate", path, "-s", "as-recorded")["passes"][0]["h2d_copies"] == 8


def test_compare_counts_a_replays_syncs_and_claims_none_for_a_simulated_run(table, tmp_path):
    def syncs(*command):
        path = tmp_path / "run.json"
        result(*command, table, "-s", "accelerate-sequential", "--gpu", "ideal", "--steps", 3, "-o", path)
        return [it["new"] for it in result("compare", path, path)["findings"] if it["metric"] == "host_syncs"]

    assert syncs("replay", "--scale", 0.01, "--repeats", 1) == [3 * 4]  # a blocking copy for each block
    assert syncs("simulate") == []


def test_a_simulated_wait_for_the_launch_queue_counts_once(tmp_path):
    table, path = tmp_path / "long.csv", tmp_path / "run.json"
    table.write_text("name,bytes,compute_ms\n" + "".join(f"blocks.{n},1000,1\n" for n in range(3000)))
    result("simulate", table, "-s", "resident", "--gpu", "rtx-4090", "--steps", 1, "-o", path)
    waits = result("show", path)["host_syncs"]
    assert 1.5 < sum(each["time_s"] for each in waits) < 3.1  # the host cannot wait for longer than the run
