"""Plugins: the package of docs/extending.md, found through its entry points, and classes registered directly."""

import os
import re
import subprocess
import sys
import tomllib

import pytest

from hfr_core import HfrError, load_matcher
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import CHANGED_PLUGIN_WARNING, Matcher
from hfr_core.matching.provenance import compute_settings_hash
from hfr_core.plugins import register_scorer
from hfr_core.registry import FEATURES, SCORERS
from tests.support.paths import ROOT

PAGE = (ROOT / "docs/extending.md").read_text()
FILES = dict(re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))
ASSIGNMENTS = [*re.findall(r"--set (\S+)", PAGE), "least_images=1", "standardize=true"]
TRAINING_SCRIPT = """
import sys
from pathlib import Path
from hfr_core.cache.store import FeatureStore
from hfr_core.config.overrides import load_settings
from hfr_core.datasets.manifests import read_manifest
from hfr_core.features.extraction import extract_features
from hfr_core.matching.matcher import Matcher
settings, samples = load_settings("dense", assignments=sys.argv[2:]), read_manifest(Path(sys.argv[1]))[:20]
matcher = Matcher.fit(settings, extract_features(samples, settings, FeatureStore(Path("store"))))
matcher.save("model")
print(matcher.id, matcher.score(samples[0].image, samples[1].image).item())
"""
SCORING_SCRIPT = """
import sys
from pathlib import Path
from hfr_core import load_matcher
from hfr_core.datasets.manifests import read_manifest
matcher, samples = load_matcher("model"), read_manifest(Path(sys.argv[1]))
print(matcher.id, matcher.score(samples[0].image, samples[1].image).item())
"""


def install_distribution(directory, name, entry_points):
    (metadata := directory / f"{name}-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{kind} = {module}\n" for kind, module in modules.items())
            for group, modules in entry_points.items()
        )
    )


def unload_plugins():
    """Return this process to the state before any plugin was imported."""
    for name in [name for name in sys.modules if name.startswith("hfr_example")]:
        del sys.modules[name]
    for registry in (FEATURES, SCORERS):
        registry._registrations = {
            kind: entry for kind, entry in registry._registrations.items() if not entry.is_plugin
        }


@pytest.fixture
def site(tmp_path):
    """A directory with the documented package, and with a second package whose plugins are all faulty."""
    (tmp_path / "hfr_example").mkdir()
    for name, content in (FILES | {"hfr_example/__init__.py": ""}).items():
        (tmp_path / name).write_text(content)
    install_distribution(tmp_path, "hfr_example", tomllib.loads(FILES["pyproject.toml"])["project"]["entry-points"])
    faulty = {"broken": "hfr_example_absent", "unregistered": "json", "lda": "hfr_example_absent"}
    install_distribution(tmp_path, "faulty", {"hfr.scorers": faulty})
    yield tmp_path
    unload_plugins()


@pytest.fixture
def installed_site(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    return site


def test_plugin_matcher_trains_and_scores_in_new_processes_and_names_a_missing_plugin(site, manifest):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT)))}
    trained, loaded = (
        subprocess.check_output(
            [sys.executable, "-c", script, manifest, *ASSIGNMENTS], env=environment, cwd=site
        ).split()
        for script in (TRAINING_SCRIPT, SCORING_SCRIPT)
    )
    assert loaded[0] == trained[0]
    assert float(loaded[1]) == pytest.approx(float(trained[1]), rel=1e-5)
    with pytest.raises(HfrError, match=r"^There is no feature kind 'pixels'.*entry-point group hfr\.features"):
        load_matcher(site / "model")


def test_plugin_settings_are_validated_and_swept(installed_site):
    settings = load_settings("dense", assignments=ASSIGNMENTS[::-1])
    assert settings.channels["dense"].feature.stride == 8
    assert list(settings.sweep.space) == ["pca", "ridge"]
    scorer = settings.apply_overrides({"scorer.kind": "lda"}).channels["dense"].scorer
    assert scorer.model_dump(exclude_none=True) == {"kind": "lda", "pca": 1000, "ridge": 0.4, "least_images": 1}
    with pytest.raises(HfrError, match=r"channels\.dense\.feature\.stride = 0"):
        settings.apply_overrides({"stride": 0})


def test_faulty_plugins_fail_only_when_selected(installed_site):
    assert {"broken", "euclidean", "lda"} <= set(SCORERS.list_kinds())
    assert SCORERS.get_class("lda").__module__ == "hfr_core.scorers.lda"
    with pytest.raises(HfrError, match=r"'broken'.*cannot be imported: ModuleNotFoundError"):
        load_settings("dense", overrides={"scorer.kind": "broken"})
    with pytest.raises(HfrError, match="registers no such kind"):
        load_settings("dense", overrides={"scorer.kind": "unregistered"})
    with pytest.raises(HfrError, match="'kissme', which is built in"):
        register_scorer("kissme")(type("Replacement", (SCORERS.get_class("lda"),), {}))
    install_distribution(installed_site, "duplicate", {"hfr.features": {"pixels": "json"}})
    with pytest.raises(HfrError, match="several packages"):
        FEATURES.get_class("pixels")


def test_edited_plugin_invalidates_cached_results(installed_site, fold, tmp_path):
    def train_matcher():
        settings = load_settings("dense", assignments=ASSIGNMENTS)
        matcher = Matcher.fit(settings, extract_features(fold.train[:10], settings, FeatureStore(tmp_path / "store")))
        return matcher, (
            matcher.id,
            compute_settings_hash(settings),
            len(list(tmp_path.glob("store/copies/*.parquet"))),
        )

    matcher, original = train_matcher()
    assert train_matcher()[1] == original
    assert CHANGED_PLUGIN_WARNING not in matcher.warnings
    (installed_site / "hfr_example/helper.py").write_text("VALUE = 1\n")
    assert train_matcher()[1][1] != original[1]
    unload_plugins()
    assert all(new != old for new, old in zip(train_matcher()[1], original, strict=True))
    assert CHANGED_PLUGIN_WARNING in matcher.warnings


def test_class_without_a_source_file_trains_and_is_never_cached(site, fold, tmp_path):
    for name in ("hfr_example/pixels.py", "hfr_example/euclidean.py"):
        exec(FILES[name], {"__name__": "notebook"})
    settings = load_settings("dense", assignments=ASSIGNMENTS)
    Matcher.fit(settings, extract_features(fold.train[:10], settings, FeatureStore(tmp_path / "store")))
    assert compute_settings_hash(settings) != compute_settings_hash(settings)
    assert not list(tmp_path.glob("store/copies/*.parquet"))
