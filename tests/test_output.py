import random

import pytest

from nexrun.output import HEAD_LEN, TAIL_LEN, RunOutput, beyond


def new_output():
    return RunOutput(dict, lambda *_: None)


@pytest.mark.parametrize("seed", range(20))
def test_output_that_comes_from_another_process_in_excerpts_is_the_same(seed):
    rng, whole, there, here = random.Random(seed), new_output(), new_output(), new_output()
    for _ in range(12):
        text = "".join(rng.choices("abc\n", k=rng.choice([1, 9000, 70_000])))
        whole.add("stdout", text)
        there.add("stdout", text)
        if rng.random() < 0.5:
            here.extend("stdout", there.take())
            assert str(here) == str(whole)


@pytest.mark.parametrize("seed", range(5))
def test_output_keeps_its_start_and_end_and_can_be_followed(seed):
    rng, output, whole, position = random.Random(seed), new_output(), "", 0
    for _ in range(60):
        text = "".join(rng.choices("abc\n", k=rng.choice([1, 300, 9000])))
        whole += text
        output.add("stdout", text)
        new, position = beyond(str(output), position)
        assert new == text and position == len(whole)
    left_out = f"\n[... {len(whole) - HEAD_LEN - TAIL_LEN:,} characters left out ...]\n"
    assert str(output) == whole[:HEAD_LEN] + left_out + whole[-TAIL_LEN:]
    assert beyond(str(output), 10)[0] == str(output)[10:]
