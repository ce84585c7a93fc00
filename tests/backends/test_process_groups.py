"""The undocumented parts of torch that tensor parallelism uses. Run these to raise torch's cap."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as distributed

from headstart.backends.tensor_parallel.process_groups import gloo_group, nccl_group
from headstart.machine import RankInfo

TIMEOUT = timedelta(seconds=77)
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU")


@pytest.mark.parametrize(
    ("build", "device"), [(gloo_group, "cpu"), pytest.param(nccl_group, "cuda", marks=NEEDS_GPU)]
)
def test_a_group_reduces_and_leaves_the_default_group_alone(build, device):
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    group = build(distributed.HashStore(), RankInfo(), TIMEOUT)
    partial_sums = torch.arange(3.0, device=device)
    group.allreduce([partial_sums]).wait()
    assert (partial_sums.tolist(), group.options._timeout) == ([0, 1, 2], TIMEOUT)
    assert not distributed.is_initialized()
    assert os.environ.get("GLOO_SOCKET_IFNAME") == interface
    group.abort()


def test_the_timeout_of_nccls_options_can_be_set():
    """They inherit it from this class, which a build without NCCL has too."""
    options = torch._C._distributed_c10d.Backend.Options("nccl")
    assert isinstance(options._timeout, timedelta)
    options._timeout = TIMEOUT
    assert options._timeout == TIMEOUT
