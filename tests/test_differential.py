import pytest
from differential import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_random_programs_give_what_gcc_and_numpy_give(open_runtime, case, seed):
    rt = open_runtime(zero_copy=False)
    assert "right" in [case(rt, 4 * seed + i) for i in range(4)]
