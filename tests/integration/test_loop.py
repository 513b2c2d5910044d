"""The training loop and its tasks: losses, checkpoints, divergence and data parallelism."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

from hfr_core.config.schema import AdaptationSettings, ComputeSettings, GeneratorSettings, TuningSettings
from hfr_core.networks.backbones import Backbone, load_backbone
from hfr_core.networks.dvg import Decoder
from hfr_core.training import loop
from hfr_core.training.adaptation_task import AdaptationTask
from hfr_core.training.checkpoints import save_tensors
from hfr_core.training.distributed import join_process_group
from hfr_core.training.finetuning_task import FINETUNING_TASKS
from hfr_core.training.generator_task import GeneratorTask
from hfr_core.training.jobs import DivergedError, PortraitDataset, TrainingJob, TrainingProgress
from hfr_core.training.loop import StepRunner, run_training
from hfr_core.training.pairs import PairSampler, sample_warp_grids
from hfr_core.training.trainer import Trainer

TINY_GENERATOR = {"size": 64, "width": 1 / 16, "latent": 4, "batch": 2, "warm_up": 0}
LOSS_NAMES_BY_SETTING = {
    "reconstruction": "reconstruction",
    "kl": "kl",
    "adversarial": "adversarial",
    "lambda1": "alignment",
    "lambda2": "identity_pair",
    "lambda3": "identity_rebuilt",
    "lambda4": "diversity",
}
FLOAT32_CPU = ComputeSettings(precision="float32", gpus=0)


def build_portraits(side=144):
    images = np.random.default_rng(0).integers(256, size=(9, side, side, 3), dtype=np.uint8)
    return PortraitDataset(images, np.array([0, 1, 2, 0, 1, 2, 0, 0, 2]), np.array([0, 0, 0, 1, 1, 1, 1, 0, 1], bool))


class TinyBackbone(Backbone):
    """A cheap substitute for the real backbones, for tests of the loop and of the loss arithmetic."""

    dimensions, input_size = 8, 16

    def __init__(self):
        super().__init__()
        self.stem, self.fc = torch.nn.Conv2d(3, 4, 4, stride=4), torch.nn.Linear(64, self.dimensions)

    def compute_embeddings(self, images):
        return self.fc(self.stem(images - 0.5).tanh().flatten(1))


DLIB, LIGHTCNN9 = (partial(load_backbone, name, None) for name in ("dlib", "lightcnn9"))


def create_generator_factory(backbone=TinyBackbone, **overrides):
    return partial(GeneratorTask, GeneratorSettings(**TINY_GENERATOR | overrides), build_portraits, backbone)


def create_finetuning_factory(loss, backbone=TinyBackbone, **overrides):
    settings = TuningSettings(**{"loss": loss, "steps": 8, "real": 2, "generated": 2} | overrides)
    decoder = partial(Decoder, GeneratorSettings(**TINY_GENERATOR)) if settings.generated else None
    return partial(FINETUNING_TASKS[loss], settings, 0, build_portraits, backbone, decoder)


def create_job(build, directory, device="cpu", steps=8):
    return TrainingJob(
        "network", steps, 0, ComputeSettings(gpus=int(device == "cuda"), checkpoint_seconds=0), directory, build
    )


def compute_first_losses(build):
    runner = StepRunner(build, 0, FLOAT32_CPU)
    return runner.task, runner.task(runner.load_inputs(0))


def run_until_interrupted(job, step):
    def interrupt_training(progress):
        if progress.step == step:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_training(job, interrupt_training)


@pytest.fixture(autouse=True)
def short_report_interval(monkeypatch):
    monkeypatch.setattr(loop, "REPORT_INTERVAL_STEPS", 2)


def test_sampler_pairs_each_probe_with_all_photos_of_its_subject():
    rows = PairSampler(build_portraits()).sample_batch(np.random.default_rng(0), 500)["rows"]
    assert {tuple(row) for row in rows.tolist()} == {(0, 3), (0, 6), (7, 3), (7, 6), (1, 4), (2, 5), (2, 8)}


@pytest.mark.parametrize("size", [64, 128])
def test_unwarped_crop_equals_portrait_center_or_its_mirror(size):
    sampler, factor = PairSampler(build_portraits()), 128 // size
    grids = torch.tensor(sample_warp_grids(np.random.default_rng(1), 6, warp=0))
    crops = sampler(torch.tensor([[0, 3]] * 6), grids, size).unflatten(0, (6, 2))
    centers = sampler.images[[0, 3], :, 8:-8, 8:-8] / 255
    centers = centers.reshape(2, 3, size, factor, size, factor).mean((3, 5))
    mirrored = [bool(grid[0, 0, 0, 0] > 0) for grid in grids]
    assert set(mirrored) == {False, True}
    expected = torch.stack([centers.flip(3) if mirror else centers for mirror in mirrored])
    torch.testing.assert_close(crops, expected, atol=1e-4, rtol=0)


def test_generator_total_matches_equation_9():
    _, losses = compute_first_losses(create_generator_factory())
    paper_weights = {"alignment": 50, "identity_pair": 5, "identity_rebuilt": 1000, "diversity": 0.2}
    expected = sum(paper_weights.get(term, 1) * losses[term] for term in LOSS_NAMES_BY_SETTING.values())
    torch.testing.assert_close(losses["total"] - losses["discriminator"], expected)
    _, warm_up_losses = compute_first_losses(create_generator_factory(warm_up=1))
    scaled_terms = (expected - losses["reconstruction"]) / 100
    torch.testing.assert_close(
        warm_up_losses["total"] - warm_up_losses["discriminator"], losses["reconstruction"] + scaled_terms
    )


@pytest.mark.parametrize(("weight", "term"), LOSS_NAMES_BY_SETTING.items())
def test_each_loss_can_be_disabled_or_used_in_isolation(weight, term):
    _, remaining = compute_first_losses(create_generator_factory(**{weight: 0}))
    assert remaining.keys() - {"total", "discriminator"} == set(LOSS_NAMES_BY_SETTING.values()) - {term}
    task, isolated = compute_first_losses(
        create_generator_factory(**dict.fromkeys(LOSS_NAMES_BY_SETTING, 0) | {weight: 1})
    )
    assert isolated.keys() - {"total", "discriminator"} == {term}
    isolated[term].backward()
    trained = task.encoders if term in ("kl", "alignment") else task.network
    assert all(parameter.grad.any() for parameter in trained.parameters())


def test_generator_and_discriminator_losses_have_disjoint_gradients():
    task, losses = compute_first_losses(create_generator_factory())
    losses["discriminator"].backward(retain_graph=True)
    assert {name.split(".")[0] for name, p in task.named_parameters() if p.grad is not None} == {"discriminator"}
    task.zero_grad()
    losses["adversarial"].backward()
    assert {name.split(".")[0] for name, p in task.named_parameters() if p.grad is not None} == {"encoders", "network"}


def test_baselines_use_their_loss_subset_and_unrepeated_noise():
    expected = {"vae": {"reconstruction", "kl"}, "cogan": {"adversarial", "discriminator"}}
    for method, names in expected.items():
        task, losses = compute_first_losses(create_generator_factory(method=method))
        assert losses.keys() - {"total"} == names
        assert task.network.noise_length == 8
    noise = torch.randn(3, 4)
    assert torch.equal(
        compute_first_losses(create_generator_factory())[0].network.compute_codes(noise),
        torch.cat([noise, noise], dim=1),
    )


def test_softmax_finetuning_matches_equation_12_and_trains_head_first():
    _, losses = compute_first_losses(create_finetuning_factory("paper", alpha1=0.5))
    torch.testing.assert_close(losses["total"], losses["softmax"] + 0.5 * losses["pair_distance"])
    runner = StepRunner(create_finetuning_factory("paper"), 0, FLOAT32_CPU)
    backbone, head = runner.task.network.fc.weight, runner.task.head.weight
    for step, updates_backbone in ((1, False), (2, True)):
        before = backbone.clone(), head.clone()
        runner.run_step(step)
        assert (not torch.equal(backbone, before[0]), not torch.equal(head, before[1])) == (updates_backbone, True)


def test_generated_pairs_leave_real_batch_unchanged_and_respect_pool_size():
    def sample_inputs(step, **overrides):
        return create_finetuning_factory("paper", **overrides)().sample_inputs(step, np.random.default_rng(step))

    with_generated = sample_inputs(0)
    for name, rows in sample_inputs(0, generated=0).items():
        np.testing.assert_array_equal(rows, with_generated[name])
    assert len({row.tobytes() for step in (0, 1) for row in sample_inputs(step, pool=3, generated=20)["noise"]}) == 3


@pytest.mark.parametrize(
    "build",
    [
        create_generator_factory(DLIB),
        create_generator_factory(method="cogan"),
        create_finetuning_factory("contrastive", DLIB),
        create_finetuning_factory("paper", LIGHTCNN9),
        partial(AdaptationTask, AdaptationSettings(steps=8, batch=2), partial(build_portraits, side=128), DLIB),
    ],
    ids=["dvg", "cogan", "contrastive", "paper", "adaptation"],
)
def test_resumed_run_reproduces_uninterrupted_weights(build, device, tmp_path):
    # On a GPU, steps are replayed as a CUDA graph from the third on, so both parts of the run need four.
    step_count = 8 if device == "cuda" else 4
    uninterrupted, interrupted = (
        create_job(build, tmp_path / name, device, step_count) for name in ("uninterrupted", "interrupted")
    )
    expected, resumed = [], []
    run_training(uninterrupted, expected.append)

    run_until_interrupted(interrupted, step=step_count // 2)
    assert (interrupted.checkpoint_path.exists(), interrupted.weights_path.exists()) == (True, False)
    run_training(
        replace(interrupted, compute=interrupted.compute.model_copy(update={"checkpoint_seconds": 60})), resumed.append
    )
    assert resumed == expected
    assert [progress.step for progress in resumed] == list(range(2, step_count + 1, 2))
    assert interrupted.weights_path.read_bytes() == uninterrupted.weights_path.read_bytes()
    assert not interrupted.checkpoint_path.exists()


def test_divergence_stops_training_and_keeps_last_finite_checkpoint(device, tmp_path):
    def build_diverging_task():
        task = create_generator_factory(method="vae")()
        task.get_learning_rates = lambda step: [1e-3 if step < 4 else 1e30]
        return task

    job, reported = create_job(build_diverging_task, tmp_path, device), []
    with pytest.raises(DivergedError, match=r"no longer finite by step 6.*checkpoint.safetensors"):
        run_training(job, reported.append)
    assert [progress.step for progress in reported] == [2, 4]
    assert all(np.isfinite(array).all() for array in safetensors.numpy.load_file(job.checkpoint_path).values())
    assert not job.weights_path.exists()


def test_trainer_reduces_loss_and_caches_weights(device, tmp_path):
    job, reported = (
        create_job(create_generator_factory(method="vae", learning_rate=3e-3), tmp_path, device, steps=30),
        [],
    )
    weights = Trainer(launch=lambda job, _: run_training(job, reported.append)).get_or_train_weights(job)
    assert reported[-1].losses["total"] < 0.8 * reported[0].losses["total"]
    assert Trainer(launch=None).get_or_train_weights(job).keys() == weights.keys()


def compute_gradients():
    gradients = []
    for build in (
        create_generator_factory(batch=8, judged=4),
        create_generator_factory(method="cogan", batch=4),
        *map(create_finetuning_factory, FINETUNING_TASKS),
    ):
        runner = StepRunner(build, 0, FLOAT32_CPU)
        runner.module(runner.load_inputs(0))["total"].backward()
        gradients += [
            torch.cat([p.grad.flatten() for p in module.parameters()])
            for module in runner.task.children()
            if any(p.requires_grad for p in module.parameters())
        ]
    return gradients


def save_gradients(rank, directory):
    torch.set_num_threads(1)
    with join_process_group(torch.distributed.FileStore(str(directory / "rendezvous"), 2), rank, 2):
        torch.save(compute_gradients(), directory / f"{rank}.pt")


def test_two_worker_gradients_match_single_worker(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(save_gradients, (tmp_path,), nprocs=2)
    for expected, first, second in zip(
        compute_gradients(), *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True
    ):
        assert torch.equal(first, second)
        assert (first - expected).norm() < 2e-3 * expected.norm()


def test_checkpoint_with_keys_of_another_version_restarts_training(tmp_path, caplog):
    intact, outdated = (
        create_job(create_generator_factory(method="vae"), tmp_path / name, steps=4) for name in ("intact", "outdated")
    )
    run_until_interrupted(outdated, step=2)
    tensors = safetensors.torch.load(outdated.checkpoint_path.read_bytes())
    renamed = {key.replace("network.", "product."): tensor for key, tensor in tensors.items()}
    save_tensors(outdated.checkpoint_path, renamed, [TrainingProgress(2, {})])
    for job in (intact, outdated):
        Trainer().get_or_train_weights(job)
    assert outdated.weights_path.read_bytes() == intact.weights_path.read_bytes()
    assert "checkpoint.safetensors was written by another version" in caplog.text


def zero_last_bytes(file):
    file.write_bytes(file.read_bytes()[:-1000] + bytes(1000))


def test_corrupt_checkpoint_or_weights_file_triggers_retraining(tmp_path, caplog):
    intact, corrupt = (
        create_job(create_generator_factory(method="vae"), tmp_path / name, steps=4) for name in ("intact", "corrupt")
    )
    Trainer().get_or_train_weights(intact)
    run_until_interrupted(corrupt, step=2)
    for file in (corrupt.checkpoint_path, corrupt.weights_path):
        zero_last_bytes(file)
        Trainer().get_or_train_weights(corrupt)
        assert corrupt.weights_path.read_bytes() == intact.weights_path.read_bytes()
    assert caplog.text.count("checkpoint.safetensors has no valid checksum") == 1
