"""What a host replay says of interference. Whether there is any depends on the computer, so both pass."""

import offsim
from command_line import run


def test_a_replay_is_inconclusive_exactly_when_a_run_that_counts_was_disturbed(table):
    replay = offsim.replay(table, gpu="ideal", scale=0.01, repeats=1)
    assert replay.inconclusive == (replay.interference_share > 0.05)
    assert replay.discarded_runs in ((2,) if replay.inconclusive else (0, 1, 2))
    assert "inconclusive" in repr(replay)


def test_the_text_gives_one_verdict_on_interference(table):
    done = run("replay", table, "--gpu", "ideal", "--scale", 0.01, "--repeats", 1)
    assert done.returncode == 0
    assert ("INCONCLUSIVE" in done.stdout) != ("Interference was at most" in done.stdout)
