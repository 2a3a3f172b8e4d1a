import pytest

from margrave.parallel.thread_pool import parallel_map


def test_parallel_map_preserves_order_when_nested():
    sums = parallel_map(lambda count: sum(parallel_map(abs, range(-count, 0), 3)), range(6), 3)
    assert sums == [0, 1, 3, 6, 10, 15]


def test_parallel_map_propagates_errors():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda divisor: 1 / divisor, range(-20, 20), 3)
