import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from sb3_pg.backends.numba import gemm

#: Sizes at the boundaries of the register tiles and of the packed blocks.
SIZES = st.sampled_from([1, 2, 3, 4, 5, 8, 9, 15, 16, 17, 63, 64, 65, 83, 128, 129, 300])


@settings(max_examples=600)
@given(m=SIZES, k=SIZES, n=SIZES, orders=st.sampled_from(["CC", "CF", "FC", "FF"]), accumulate=st.booleans())
def test_gemm_matches_numpy_and_writes_only_its_output(m, k, n, orders, accumulate):
    # Small integers make every sum exact.
    rng = np.random.default_rng(m + k + n)
    a = np.array(rng.integers(-5, 6, (m, k)), np.float32, order=orders[0])
    b = np.array(rng.integers(-5, 6, (k, n)), np.float32, order=orders[1])
    padded_output = rng.integers(-5, 6, (m + 16, n)).astype(np.float32)
    expected = padded_output.copy()
    expected[8:-8] = a @ b + accumulate * padded_output[8:-8]
    a_operand = (a.T, True) if orders[0] == "F" else (a, False)
    b_operand = (b.T, True) if orders[1] == "F" else (b, False)
    gemm.multiply(*a_operand, *b_operand, padded_output[8:-8], m, k, n, accumulate)
    assert_array_equal(padded_output, expected)
