import random

import pytest

from nexrun.output import HEAD, TAIL, Output, beyond


@pytest.mark.parametrize("seed", range(5))
def test_output_keeps_its_start_and_end_and_can_be_followed(seed):
    rng, output, whole, position = random.Random(seed), Output(), "", 0
    for _ in range(60):
        text = "".join(rng.choices("abc\n", k=rng.choice([1, 300, 9000])))
        whole += text
        output.add("stdout", text)
        new, position = beyond(str(output), position)
        assert new == text and position == len(whole)
    left_out = f"\n[... {len(whole) - HEAD - TAIL:,} characters left out ...]\n"
    assert str(output) == whole[:HEAD] + left_out + whole[-TAIL:]
    assert beyond(str(output), 10)[0] == str(output)[10:]
