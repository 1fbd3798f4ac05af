import os

import pytest

from edgespec.errors import UsageError
from edgespec.report import bandwidth


def pretend_memory(monkeypatch, mebibytes):
    sizes = {"SC_PHYS_PAGES": mebibytes * 256, "SC_PAGE_SIZE": 4096}
    monkeypatch.setattr(os, "sysconf", sizes.__getitem__, raising=False)


@pytest.mark.parametrize(("memory", "buffer"), [(16384, 512), (2048, 256), (-1, 512)])
def test_the_buffer_spares_a_small_machine(monkeypatch, memory, buffer):
    pretend_memory(monkeypatch, memory)
    assert bandwidth.buffer_mebibytes() == buffer


@pytest.mark.parametrize("kernel_sets", [bandwidth.kernel_sets, list])
def test_real_reads_give_a_rate_that_memory_can_have(monkeypatch, kernel_sets):
    pretend_memory(monkeypatch, 256)
    monkeypatch.setattr(bandwidth, "kernel_sets", kernel_sets)
    assert 1e7 < bandwidth.memory_bandwidth(2) < 5e12


@pytest.mark.parametrize(("sets", "seconds"), [(["scalar"], 4), (["scalar", "avx2"], 2)])
def test_the_best_read_counts_and_scalar_kernels_are_not_used(monkeypatch, sets, seconds):
    pretend_memory(monkeypatch, 64)
    monkeypatch.setattr(bandwidth, "kernel_sets", lambda: sets)
    monkeypatch.setattr(bandwidth, "_native_reads", lambda threads, mebibytes: [9, 2, 3])
    monkeypatch.setattr(bandwidth, "_numpy_reads", lambda threads, mebibytes: [9, 4, 5])
    assert bandwidth.memory_bandwidth(1) == 8 * 2**20 / seconds


def test_a_bad_thread_count_is_refused():
    with pytest.raises(UsageError, match="threads"):
        bandwidth.memory_bandwidth(0)
