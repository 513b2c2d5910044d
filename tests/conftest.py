"""Options, test order and the fixtures that all test directories share.

Unit tests and GPU hosts load this module, so database drivers and servers are imported inside their fixtures.
"""

import os
import shutil
import signal
from pathlib import Path

import pytest

from flows.environment import isolate_environment
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.datasets.manifests import read_manifest, select_photos
from hfr_core.datasets.protocols import split_holdout
from hfr_core.datasets.synthetic import synthesize_dataset
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import Matcher
from hfr_core.storage.atomic_writes import write_file
from hfr_core.storage.pretrained import BACKBONE_FILES, YUNET, get_models_directory
from hfr_core.storage.workspace import Workspace
from tests.support.global_state import restore_global_state
from tests.support.settings import SMALL_BOVW_OVERRIDES

isolate_environment()
os.environ["HF_HUB_OFFLINE"] = "1"
# A shell starts background jobs with SIGINT ignored. Subprocesses would inherit that, and some tests interrupt them.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The slowest files first. test_run and test_schedule build the shared workspaces while the other worker runs
# test_cluster, so that no later file waits for one.
SLOW_FILES = [
    "test_cluster.py",
    "test_run.py",
    "test_schedule.py",
    "test_real_faces.py",
    "test_retraining.py",
    "test_dvg_commands.py",
    "test_dvg_platform.py",
    "test_dvc.py",
    "test_default_preset.py",
    "test_serve.py",
    "test_install.py",
    "test_deployment.py",
    "test_interruption.py",
    "test_sweep.py",
]
DIRECTORY_ORDER = ["e2e", "integration", "unit"]


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail each test that skips, unless it needs a GPU")
    parser.addoption("--reverse-order", action="store_true", help="run the tests in reverse, to find order dependence")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under xdist, schedule the slowest files first, so that all workers finish at about the same time."""

    def get_index(name, names):
        return names.index(name) if name in names else len(names)

    if config.getoption("--reverse-order"):
        items.reverse()
    if hasattr(config, "workerinput"):
        items.sort(
            key=lambda item: (get_index(item.path.name, SLOW_FILES), get_index(item.path.parent.name, DIRECTORY_ORDER))
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="module", autouse=True)
def isolated_global_state():
    """Keep a module's changes to `os.environ` and to MLflow's globals from the later modules of its worker."""
    with restore_global_state():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return request.param


@pytest.fixture(scope="session")
def vlfeat():
    return pytest.importorskip("cyvlfeat.sift", reason="needs cyvlfeat, which needs the package libvlfeat-dev")


@pytest.fixture(scope="session")
def yunet():
    if not YUNET.path.exists():
        pytest.skip(f"needs {YUNET.name} in HFR_MODELS; `make test` gets it")


@pytest.fixture(scope="session")
def dlib_file():
    if not BACKBONE_FILES["dlib"].path.exists():
        pytest.skip(f"needs {BACKBONE_FILES['dlib'].name} in HFR_MODELS; `make test` gets it")
    return BACKBONE_FILES["dlib"].path


@pytest.fixture(scope="session")
def pretrained_models():
    """HFR_MODELS, with SFace and EdgeFace-S. A missing file is copied from HFR_TEST_MODELS, atomically."""
    directory = get_models_directory()
    for name in ("face_recognition_sface_2021dec.onnx", "edgeface_s_gamma_05.pt"):
        if not (directory / name).exists():
            source = Path(os.environ.get("HFR_TEST_MODELS", ""), name)
            if not source.exists():
                pytest.skip(f"needs {name} in HFR_MODELS or in the directory HFR_TEST_MODELS")
            write_file(directory / name, source.read_bytes())
    return directory


@pytest.fixture(scope="session")
def program():
    """A function that returns the path of an executable, or skips the test if it is not installed."""
    return lambda name: shutil.which(name) or pytest.skip(f"needs the system package {name}")


@pytest.fixture(scope="session")
def real_data(yunet):
    directory = Path(os.environ.get("HFR_TEST_DATA", "")).absolute()
    if not (directory / "cufs").is_dir():
        pytest.skip("needs the face datasets in the directory HFR_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def manifest(tmp_path_factory):
    """30 synthetic subjects: 18 to train on and 12 to test."""
    return synthesize_dataset(tmp_path_factory.mktemp("synthetic"), 30, seed=1)


@pytest.fixture(scope="session")
def settings():
    return load_settings("bovw", (), SMALL_BOVW_OVERRIDES)


@pytest.fixture(scope="session")
def fold(manifest, settings):
    return split_holdout(read_manifest(manifest), settings)


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return FeatureStore(tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def faces(fold, settings, store):
    return extract_features(fold.train, settings, store)


@pytest.fixture(scope="session")
def matcher(settings, faces):
    return Matcher.fit(settings, faces)


@pytest.fixture(scope="session")
def second_matcher(settings, faces):
    return Matcher.fit(settings.apply_overrides({"scorer.kind": "joint_bayesian", "pca": 12}), faces)


@pytest.fixture(scope="session")
def postgresql():
    from tests.support.postgresql import start_postgresql

    if not (initdb_paths := sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))):
        pytest.skip("needs the system package postgresql")
    with start_postgresql(initdb_paths[-1].parent) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def workspace(request, tmp_path):
    url = request.getfixturevalue("postgresql").create_database() if request.param == "postgresql" else None
    return Workspace(tmp_path / "workspace", url)


@pytest.fixture
def gallery(workspace, matcher, fold):
    """The 12 test subjects, with two photos each."""
    from tests.support.galleries import create_gallery

    gallery = create_gallery(workspace, matcher, select_photos(fold.test))
    yield gallery
    gallery.database.close()
