"""The resources that Ray Train workers get on a cluster."""

import pytest

from flows.integrations.ray.training import Placement, compute_placement
from hfr_core import HfrError
from hfr_core.config.schema import ComputeSettings


@pytest.mark.parametrize(
    ("compute", "nodes", "expected"),
    [
        ({}, [{"CPU": 2}], Placement(1, 0, 2)),
        ({"workers": 2}, [{"CPU": 2}], Placement(1, 0, 1)),
        ({}, [{"CPU": 16, "GPU": 1}], Placement(16, 1, 1)),
        ({"gpus": 0.25}, [{"CPU": 16, "GPU": 1}], Placement(4, 0.25, 4)),
        ({"gpus": 0.6}, [{"CPU": 16, "GPU": 2}], Placement(8, 0.6, 2)),
        ({"gpus": 0}, [{"CPU": 8, "GPU": 1}], Placement(2, 0, 4)),
        ({}, [{"CPU": 64}, {"CPU": 8, "GPU": 1}, {}], Placement(8, 1, 1)),  # no worker spans two nodes
        ({"workers": 3}, [{"CPU": 5}, {"CPU": 3}], Placement(1, 0, 2)),
    ],
)
def test_placement_divides_the_cluster_among_four_jobs(compute, nodes, expected):
    assert compute_placement(ComputeSettings(**compute), nodes, 4) == expected


@pytest.mark.parametrize("compute", [{"workers": 9}, {"workers": 2}, {"workers": 3, "gpus": 0.4}])
def test_request_beyond_the_cluster_capacity_is_rejected(compute):
    with pytest.raises(HfrError, match=r"the cluster has 8 CPU\(s\) and 1 GPU"):
        compute_placement(ComputeSettings(**compute), [{"CPU": 8, "GPU": 1}])
