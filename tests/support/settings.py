"""Overrides that make each preset cheap enough for tests."""

SMALL_DENSE_OVERRIDES = ["words=32", "least_images=300"]  # for the preset dense
SMALL_PERSON_OVERRIDES = [
    *("tuning.steps=2", "tuning.batch=2", "dense.feature.realign=0"),
    *(f"{channel}.scorer.least_images=0" for channel in ("sface", "dlib", "dense")),
]
SMALL_BOVW_OVERRIDES = ["words=64", "samples=8000", "layout=spatial", "square_root=true", "pca=30"]  # for bovw
# For the preset dvg-small: it trains in seconds, and still runs every stage.
TINY_DVG_OVERRIDES = [
    *("size=64", "width=0.0625", "latent=8", "batch=4", "generator.steps=10", "warm_up=2", "measured=20"),
    *("tuning.steps=10", "real=4", "generated=2"),
]
MINIMAL_GENERATOR_OVERRIDES = ["generator.steps=2", "warm_up=1", "batch=2", "prior=standard", "measured=6"]


def build_set_flags(*assignments):
    return [argument for assignment in assignments for argument in ("--set", assignment)]


DENSE_FLAGS = ["--preset", "dense"]
SMALL_BOVW_FLAGS = ["--preset", "bovw", *build_set_flags(*SMALL_BOVW_OVERRIDES)]
SWEEP_SPACE = {
    "words": [32, 64],
    "pca": [3, 10],  # excludes the value of SMALL_BOVW_OVERRIDES, 30
    "layout": ["scales", "spatial"],
    "scorer.kind": ["lda", "kissme", "joint_bayesian"],
}
SWEEP_TRIAL_COUNT = 12  # more than the random start-up trials, so that Optuna's sampler proposes some
SWEEP_FLAGS = [*SMALL_BOVW_FLAGS, *build_set_flags(f"sweep.space={SWEEP_SPACE}", f"trials={SWEEP_TRIAL_COUNT}")]
RETRAINING_FLAGS = [*SMALL_BOVW_FLAGS, *build_set_flags("trials=1", "folds_used=1", "least_subjects=5")]
