"""Adapting a probe encoder: its losses against explicit formulas, its batches, and what it trains."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from hfr_core.config.schema import AdaptationSettings, ComputeSettings
from hfr_core.networks.backbones.base import Head, StagedBackbone
from hfr_core.training.adaptation_task import AdaptationTask
from hfr_core.training.jobs import PortraitDataset
from hfr_core.training.loop import StepRunner
from hfr_core.training.losses import compute_map_loss, compute_retrieval_loss
from hfr_core.training.pairs import PairSampler

# Subject 0: photos 0, 1 and 2, probes 3 and 4 made from photos 0 and 2, and probe 5 without a source.
# Subject 1: photo 6, and probe 7 without a source. Subject 2: photo 8, and probe 9 made from it.
SUBJECTS = np.array([0, 0, 0, 0, 0, 0, 1, 1, 2, 2])
IS_PHOTO = np.array([1, 1, 1, 0, 0, 0, 1, 0, 1, 0], bool)
SOURCES = np.array([-1, -1, -1, 0, 2, -1, -1, -1, -1, 8])


def build_portraits():
    """Smooth random photos. A probe is the negative of its source, or of its subject's first photo."""
    images = np.random.default_rng(0).integers(256, size=(10, 4, 4, 3), dtype=np.uint8).repeat(32, 1).repeat(32, 2)
    images[~IS_PHOTO] = 255 - images[[0, 2, 0, 6, 8]]
    return PortraitDataset(images, SUBJECTS, IS_PHOTO, SOURCES)


class TinyBackbone(StagedBackbone):
    dimensions = 8

    def __init__(self):
        super().__init__()
        head = Head(nn.Flatten(), nn.Linear(4 * 7 * 7, self.dimensions))
        self.stages = nn.Sequential(nn.Conv2d(3, 4, 16, stride=16), nn.Conv2d(4, 4, 3, padding=1, groups=4), head)


def create_task_factory(**overrides):
    return partial(AdaptationTask, AdaptationSettings(**overrides), build_portraits, TinyBackbone)


def test_retrieval_loss_equals_the_formula():
    probe, gallery = torch.tensor([[3.0, 4.0]]), torch.tensor([[1, 0], [0, 1], [-1, 0], [0.6, 0.8]])
    is_mate, is_excluded = torch.tensor([[True, True, False, True]]), torch.tensor([[False, False, False, True]])
    expected = math.log(math.exp(1.2) + math.exp(1.6) + math.exp(-1.2)) - (1.2 + 1.6) / 2
    assert compute_retrieval_loss(probe, gallery, is_mate, is_excluded, 0.5).item() == pytest.approx(expected)


def test_map_loss_is_one_for_the_channel_means_at_any_scale():
    maps = torch.randn(5, 3, 4, 4, generator=torch.Generator().manual_seed(0)) * 30 + 7
    assert compute_map_loss(maps.mean((0, 2, 3), keepdim=True).expand_as(maps), maps).item() == pytest.approx(1)


def test_sampler_pairs_a_probe_with_its_source_only_if_there_is_no_other_photo():
    rows = PairSampler(build_portraits()).sample_batch(np.random.default_rng(0), 500)["rows"]
    expected = {(3, 1), (3, 2), (4, 0), (4, 1), (5, 0), (5, 1), (5, 2), (7, 6), (9, 8)}
    assert {tuple(row) for row in rows.tolist()} == expected


def test_teacher_sees_the_source_and_the_identity_term_excludes_it():
    inputs = create_task_factory(batch=5)().sample_inputs(0, np.random.default_rng(0))
    photos = np.flatnonzero(IS_PHOTO)
    targets = (photos[row].tolist() for row in inputs["is_mate"] & ~inputs["is_excluded"])
    actual = {probe: (reference, mates) for (probe, reference), mates in zip(inputs["rows"], targets, strict=True)}
    assert actual == {3: (0, [1, 2]), 4: (2, [0, 1]), 5: (5, [0, 1, 2]), 7: (6, [6]), 9: (8, [8])}
    assert inputs["teacher_weights"].tolist() == [0.25 if probe == 5 else 1 for probe in inputs["rows"][:, 0]]


def test_training_lowers_every_loss_and_leaves_the_teacher_and_the_head_unchanged(device):
    compute = ComputeSettings(gpus=int(device == "cuda"))
    runner = StepRunner(create_task_factory(steps=60, batch=5, learning_rate=0.1), 0, compute)
    task = runner.task
    initial, inputs = copy.deepcopy(task.state_dict()), runner.load_inputs(1000)
    before = {name: loss.item() for name, loss in task(inputs).items()}
    for step in range(60):
        runner.run_step(step)
    assert all(loss.item() < 0.8 * before[name] for name, loss in task(inputs).items())
    changed = {key for key, tensor in task.state_dict().items() if not torch.equal(tensor, initial[key])}
    assert changed == {"network.stages.0.weight", "network.stages.0.bias", "network.stages.1.bias"}
