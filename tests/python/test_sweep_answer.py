"""What `sweep` and `plan` lead with, and how much of a terminal they take."""

import ast
import functools
import shlex

import pytest

from command_line import result, run

FLUX = ("flux-dev", "--gpu", "rtx-4090", "--memory", "12GiB", "--steps", 6)
LLAMA = ("llama-3-8b", "--gpu", "rtx-3060", "--steps", 4)


@functools.cache
def swept(case):
    return result("sweep", *case)


def printed(*arguments):
    done = run(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def to_recommend(rows):
    usable = [row for row in rows if row["safe"] and row["fits"] and row["runnable"]]
    fastest = min(row["total_s"] for row in usable)
    close = [row for row in usable if row["total_s"] <= 1.03 * fastest]
    return min(close, key=lambda row: (row["peak_host_bytes"], row["total_s"]))


@pytest.mark.parametrize("case", [FLUX, LLAMA])
def test_the_answers_are_the_rows_with_least_ram_among_the_fastest(case):
    rows = swept(case)["rows"]
    assert swept(case)["recommended"] == to_recommend(rows)
    stock = [row for row in rows if "diffusers" in row["schedule"] or "accelerate" in row["schedule"]]
    assert swept(case)["baseline"] == to_recommend(stock)
    assert all(row["runnable"] for row in stock)
    assert all(row["runnable"] == bool(row["python"] or row["flags"]) for row in rows)
    assert len({row["label"] for row in rows}) == len(rows)


@pytest.mark.parametrize("case", [FLUX, LLAMA])
def test_the_default_sweep_is_one_screen_that_leads_with_the_answer_and_its_code(case):
    text, answer = printed("sweep", *case), swept(case)
    lines = text.splitlines()
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 110
    parts = [
        "Recommended: ",
        (answer["recommended"]["python"] or answer["recommended"]["flags"]).split("\n")[0][:40],
        f"Best stock setting: {answer['baseline']['label']}",
        "each runtime's best",
    ]
    places = [text.index(part) for part in parts]
    assert places == sorted(places)
    table = text[places[-1] :].split("\n\n")[0].splitlines()[1:]
    assert len(table) == len({row["runtime"] for row in answer["rows"] if row["runnable"]})
    assert "offload_type=" not in "".join(table)


def test_all_prints_every_row_and_marks_those_that_nothing_runs():
    lines = printed("sweep", *LLAMA, "--all").splitlines()
    for row in swept(LLAMA)["rows"]:
        (line,) = (line for line in lines if line.endswith(f"  {row['label']}"))
        assert line.removesuffix(row["label"]).split()[-1] == ("yes" if row["runnable"] else "no")


@pytest.mark.parametrize(
    ("runtime", "case", "meaning"),
    [
        ("diffusers", FLUX, lambda code: ast.dump(ast.parse(code))),
        ("SGLang", FLUX, lambda code: shlex.split(code.replace("\\\n", ""))),
        ("zero-inference", LLAMA, lambda code: ast.dump(ast.parse(code))),
    ],
)
def test_a_runtimes_code_is_wrapped_and_keeps_its_meaning(runtime, case, meaning):
    rows = swept(case)["rows"]
    (best,) = (row for row in rows if row["best_of_runtime"] and row["schedule"].startswith(runtime.lower()))
    text = printed("sweep", *case, "--runtime", runtime)
    code, _, schedule = text.split("\n\n", 2)[2].partition("\nFor simulate: ")
    assert max(map(len, code.splitlines())) <= 110
    assert meaning(code) == meaning(best["python"] or best["flags"])
    assert shlex.split(schedule) == ["--schedule", best["schedule"]]


def test_a_row_that_lacks_ram_says_how_much(tmp_path):
    # Copying back keeps all 6 GiB on the host, and `ideal` takes no RAM for itself.
    table = tmp_path / "layers.csv"
    table.write_text("name,bytes,compute_ms\n" + "".join(f"b.{index},1GiB,1\n" for index in range(6)))
    case = ("sweep", table, "--gpu", "ideal", "--ram", "4.5GiB", "--memory", "3GiB")
    assert "no: 1.50 GiB more RAM" in printed(*case, "--schedule", "accelerate-sequential")
    assert "accelerate by 1.50 GiB" in " ".join(printed(*case).split())


def test_a_misspelt_runtime_is_refused_before_any_work():
    done = run("sweep", "no-such-model", "--runtime", "comfy-iu")
    assert done.returncode == 2
    assert "did you mean comfyui" in done.stderr


def test_plan_leads_with_the_same_two_things_as_the_sweep():
    plan, sweep = result("plan", *LLAMA, "--frontier", 0), swept(LLAMA)
    (row,) = (row for row in sweep["rows"] if row["schedule"] == "plan")
    assert (plan["total_s"], plan["python"]) == (row["total_s"], row["python"])
    assert plan["baseline"]["schedule"] == sweep["baseline"]["schedule"]
    text = printed("plan", *LLAMA, "--frontier", 0)
    # Computing the layers that do not fit on the CPU beats uploading them, so llama.cpp wins.
    assert text.index("llama-server") < text.index("Best stock setting") < text.index("lower bound")
    (live,) = (row for row in sweep["rows"] if row["schedule"] == "plan-for-apply")
    assert "offsim.apply(model" in live["python"]


def test_show_gives_a_module_one_row_however_often_it_is_called(tmp_path):
    table = tmp_path / "tiles.csv"
    table.write_text("name,bytes,compute_ms\n" + "conv,1MiB,1\nup.0,2MiB,1\nup.1,2MiB,1\n" * 50)
    rows = [line.split() for line in printed("show", table).split("each computes\n")[1].splitlines()]
    assert [row[:-1] for row in rows] == [
        ["conv", "50", "1.00", "MiB"],
        ["up.0", "to", "1", "100", "2.00", "MiB"],
    ]


def test_a_plan_that_is_another_runtimes_policy_gets_that_runtimes_flags():
    # Only ComfyUI, which tiles the VAE by itself, fits this card. offsim.apply would run out of memory.
    got = result("plan", "wan-14b", "--gpu", "rtx-4060", "--steps", 2, "--frontier", 0)
    assert got["policy"].startswith("comfyui")
    assert (got["python"], got["runnable"]) == (None, True)
    assert got["flags"] is not None


def test_a_model_that_fits_is_recommended_as_it_is():
    assert result("sweep", "sd15", "--gpu", "rtx-4090", "--steps", 4)["recommended"]["schedule"] == "resident"


def test_gguf_weights_get_no_code_for_hooks_that_fail_on_them():
    # accelerate's raise KeyError in diffusers' GGUFParameter; diffusers' own give the plain outputs.
    schedules = ("-s", "accelerate-sequential", "-s", "accelerate-auto:max_memory=4GiB", "-s", "diffusers")
    rows = result("sweep", "flux-dev/transformer", "--weights", "q8_0", "--gpu", "rtx-4060", *schedules)[
        "rows"
    ]
    assert [row["policy"] for row in rows if row["runnable"]] == ["diffusers"]
    rows = result("sweep", "llama-3-8b", "--weights", "q8_0", "--gpu", "rtx-4060", *schedules)["rows"]
    assert not any(row["runnable"] for row in rows)


def test_deepspeed_copies_the_weights_even_where_it_does_not_pin_them():
    got = result("simulate", "llama-3-8b", "--gpu", "rtx-4090", "-s", "zero-inference:pin_memory=false")
    assert got["peak_host_bytes"] > 2 * 8.03e9


def test_long_code_leaves_the_table_its_recommended_row_and_says_what_is_left_out():
    case = ("sweep", "flux-dev", "--gpu", "rtx-3060", "--weights", "fp8", "--ram", "32GiB")
    lines = run(*case).stdout.splitlines()
    answer = result(*case)
    titles = next(index for index, line in enumerate(lines) if "each runtime's best" in line)
    table = lines[titles + 1 : lines.index("", titles)]
    assert len(lines) <= 40
    assert any(line.endswith(answer["recommended"]["label"]) for line in table)
    left_out = sum(row["best_of_runtime"] for row in answer["rows"]) - len(table)
    assert (f"({left_out} left out" in lines[titles]) == (left_out > 0)
