"""The settings schema. docs/settings.md explains each field; field names are part of every stored model."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    model_validator,
)

from hfr_core.config.keys import find_full_keys, flatten_mapping, resolve_full_key
from hfr_core.config.updates import update_settings
from hfr_core.registry import FEATURES, SCORERS, Registration, Registry

OpenUnitFloat = Annotated[float, Field(gt=0, lt=1)]
HalfOpenUnitFloat = Annotated[float, Field(gt=0, le=1)]
PixelOffset = Annotated[float, Field(ge=0, le=16)]  # of the 128-pixel crop
DESCRIPTOR_LENGTH = 128  # of SIFT: 4 x 4 bins of 8 orientations
LIGHTCNN_VIEW_BACKBONES = ("lightcnn9", "lightcnn29", "lightcnn29v2", "dlib")  # all others take ARCFACE_PORTRAIT
BUILT_IN_BACKBONES = (*LIGHTCNN_VIEW_BACKBONES, "sface", "edgeface_s", "edgeface_base")


class SettingsSection(BaseModel):
    # Defaults are validated so that 50 and 50.0 give one key in the store.
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True)


class PhowSettings(SettingsSection):
    sizes: tuple[Annotated[int, Field(ge=1, le=48)], ...] = Field((4, 6, 8, 10), min_length=1)
    step: PositiveInt = 3
    magnification: float = Field(6, ge=1)
    window: PositiveFloat = 1.5
    contrast: float = Field(0.005, ge=0)
    backend: Literal["numba", "torch", "cyvlfeat"] = "numba"


class PortraitSettings(SettingsSection):
    """An aligned color crop with a margin: LightCNN's 144 pixels rendered at `side`, or `ARCFACE_PORTRAIT`."""

    side: int = 144
    # The default is not serialized, because a view's fields are its key in the store.
    alignment: Literal["lightcnn", "arcface"] = Field("lightcnn", exclude_if=lambda value: value == "lightcnn")


DEFAULT_PORTRAIT = PortraitSettings()
ARCFACE_PORTRAIT = PortraitSettings(side=128, alignment="arcface")  # ArcFace's 112 pixels and a margin of 8
CachedView = PhowSettings | PortraitSettings  # the stored representation of a training image


class FeatureSettings(SettingsSection):
    """The base of every feature's settings. Each field of a subclass needs a default."""

    kind: str
    # Fields whose default is not None, and that are None for a stored model that lacks them.
    none_if_not_stored: ClassVar[tuple[str, ...]] = ()

    @property
    def view(self) -> CachedView:
        """The representation of each training image that the feature reads from the store."""
        return PortraitSettings()


class TuningSettings(SettingsSection):
    loss: Literal["paper", "contrastive"] = "paper"
    steps: NonNegativeInt = 4000
    real: int = Field(32, ge=2)
    generated: NonNegativeInt = 32
    pool: PositiveInt | None = None
    alpha1: NonNegativeFloat = 0.001
    learning_rate: PositiveFloat | None = None
    shift: PixelOffset = 8
    warp: PixelOffset = 0
    temperature: PositiveFloat = 0.05
    teacher: NonNegativeFloat = 0.3

    @property
    def needs_generator(self) -> bool:
        return bool(self.steps and self.generated and self.alpha1)


def _validate_backbone_name(name: str) -> str:
    if name not in BUILT_IN_BACKBONES and "/" not in name:
        raise ValueError(f"must be {', '.join(BUILT_IN_BACKBONES)}, a hub repository OWNER/NAME, or a ./DIRECTORY")
    return name


BackboneName = Annotated[str, AfterValidator(_validate_backbone_name)]


class BackboneSettings(FeatureSettings):
    """The base of the settings of every feature that starts from a pretrained network."""

    backbone: BackboneName = "sface"
    weights: str | None = None
    int8: bool | None = None

    @property
    def view(self) -> PortraitSettings:
        return ARCFACE_PORTRAIT

    @model_validator(mode="after")
    def _validate_weights(self) -> Self:
        if self.weights and self.backbone not in BUILT_IN_BACKBONES:
            raise ValueError(f"weights must be empty with the backbone {self.backbone}, which includes its weights")
        return self


class AdaptationSettings(SettingsSection):
    steps: NonNegativeInt = 180
    epochs: PositiveFloat = 8
    batch: PositiveInt = 16
    learning_rate: PositiveFloat = 0.007
    teacher: NonNegativeFloat = 1


class AdaptedSettings(BackboneSettings):
    kind: Literal["adapted"] = "adapted"
    tuning: AdaptationSettings = AdaptationSettings()


class NetworkSettings(BackboneSettings):
    kind: Literal["network"] = "network"
    backbone: BackboneName = "lightcnn29v2"
    maps: bool | None = None
    realign: Annotated[int, Field(ge=0, le=10)] | None = None
    tuning: TuningSettings = TuningSettings()

    @property
    def view(self) -> PortraitSettings:
        return DEFAULT_PORTRAIT if self.backbone in LIGHTCNN_VIEW_BACKBONES else ARCFACE_PORTRAIT

    @model_validator(mode="after")
    def _validate_realign(self) -> Self:
        if self.realign and self.view != DEFAULT_PORTRAIT:
            raise ValueError(f"realign must be 0 with the backbone {self.backbone}, which is aligned by five points")
        return self


class GeneratorSettings(SettingsSection):
    method: Literal["dvg", "vae", "cogan"] = "dvg"
    modality: str | None = None
    size: Literal[64, 128, 256] = 128
    width: float = Field(1, ge=1 / 16, le=2)
    latent: PositiveInt = 128
    prior: Literal["standard", "fitted"] = "standard"
    steps: PositiveInt = 10_000
    warm_up: NonNegativeInt = 200
    batch: int = Field(32, ge=2, multiple_of=2)
    judged: Annotated[int, Field(ge=2, multiple_of=2)] | None = None
    learning_rate: PositiveFloat = 2e-4
    warp: PixelOffset = 0
    reconstruction: NonNegativeFloat = 1
    kl: NonNegativeFloat = 1
    adversarial: NonNegativeFloat = 1
    lambda1: NonNegativeFloat = 50
    lambda2: NonNegativeFloat = 5
    lambda3: NonNegativeFloat = 1000
    lambda4: NonNegativeFloat = 0.2
    measured: int = Field(50_000, ge=2)
    scorer_pairs: int = Field(0, ge=0, le=20_000)

    @property
    def view(self) -> PortraitSettings:
        return PortraitSettings(side=max(self.size, 128) * 9 // 8)

    @property
    def identity_pair_count(self) -> int:
        return min(self.judged or self.batch, self.batch)


class ScorerSettings(SettingsSection):
    """The settings that all scorers share. A subclass may add fields, each with a default."""

    kind: str = "lda"
    pca: PositiveInt = 20
    ridge: float = Field(0.001, ge=1e-9)
    least_images: Annotated[int, Field(ge=0, le=20_000)] | None = None
    max_images: PositiveInt | None = None


def _build_kind_validator(registry: Registry) -> BeforeValidator:
    """Return a validator that parses a section with the settings class of the section's `kind`."""

    def parse_section(section: Any) -> Any:
        if isinstance(section, Mapping) and "kind" in section:
            return registry.get_class(section["kind"]).settings_class.model_validate(section)
        return section

    return BeforeValidator(parse_section)


class ChannelSettings(SettingsSection):
    feature: Annotated[SerializeAsAny[FeatureSettings], _build_kind_validator(FEATURES)]
    scorer: Annotated[SerializeAsAny[ScorerSettings], _build_kind_validator(SCORERS)] = ScorerSettings()
    weight: PositiveFloat | Literal["fitted"] = 1.0
    mirror: bool | None = None

    @property
    def augmented_view(self) -> PortraitSettings:
        """The view from which mirrored and warped copies of a stored face are made."""
        return ARCFACE_PORTRAIT if self.feature.view == ARCFACE_PORTRAIT else DEFAULT_PORTRAIT


class FaceSettings(SettingsSection):
    cropped: bool = False
    skip_failed: bool = False


class MatcherSettings(SettingsSection):
    """The settings that determine a trained matcher, and are stored with it."""

    seed: int = Field(0, ge=0, lt=2**32)
    faces: FaceSettings = FaceSettings()
    channels: dict[str, ChannelSettings] = Field(min_length=1)
    generator: GeneratorSettings | None = None

    def flatten(self) -> dict[str, Any]:
        """Return every setting by its dotted key."""
        return dict(flatten_mapping(self.model_dump(mode="json")))

    @property
    def backbones(self) -> list[BackboneSettings]:
        return [channel.feature for channel in self.channels.values() if isinstance(channel.feature, BackboneSettings)]

    @property
    def networks(self) -> list[NetworkSettings]:
        return [feature for feature in self.backbones if isinstance(feature, NetworkSettings)]

    @property
    def plugins(self) -> dict[str, Registration]:
        """The features and scorers in use that are not built in, by "ROLE KIND"."""
        return {
            f"{registry.role} {kind}": registration
            for channel in self.channels.values()
            for registry, kind in ((FEATURES, channel.feature.kind), (SCORERS, channel.scorer.kind))
            if (registration := registry.get_registration(kind)).is_plugin
        }

    @property
    def fits_weights(self) -> bool:
        return any(channel.weight == "fitted" for channel in self.channels.values())

    @property
    def active_generator(self) -> GeneratorSettings | None:
        """The generator's settings, or None if no network or scorer is trained on generated pairs."""
        if self.generator is None or any(network.tuning.needs_generator for network in self.networks):
            return self.generator
        scorers = (SCORERS.get_class(channel.scorer.kind) for channel in self.channels.values())
        is_used = self.generator.scorer_pairs and any(scorer.learns_from_examples for scorer in scorers)
        return self.generator if is_used else None

    @property
    def views(self) -> list[CachedView]:
        views = [channel.feature.view for channel in self.channels.values()]
        views += [
            channel.augmented_view
            for channel in self.channels.values()
            if channel.scorer.least_images or channel.mirror
        ]
        if generator := self.active_generator:
            views += [generator.view, PortraitSettings()]  # generator quality is measured on the default portraits
        return list(dict.fromkeys(views))


class ProtocolSettings(SettingsSection):
    """How to split a manifest that has no `split` column, and how to build the gallery of a test."""

    splits: PositiveInt = 5
    train_share: OpenUnitFloat = 48 / 123
    holdout: OpenUnitFloat = 0.25
    one_photo: bool = False


class ReportSettings(SettingsSection):
    ranks: tuple[PositiveInt, ...] = Field((1, 5, 10, 20, 40), min_length=1)
    fars: tuple[OpenUnitFloat, ...] = (0.01, 0.001)
    fpirs: tuple[OpenUnitFloat, ...] = (0.1, 0.01)


class SweepSettings(SettingsSection):
    trials: PositiveInt = 24
    at_once: PositiveInt = 4
    folds: int = Field(3, ge=2)
    folds_used: PositiveInt | None = None
    rungs: Annotated[tuple[HalfOpenUnitFloat, ...], AfterValidator(lambda rungs: tuple(sorted(set(rungs))))] = Field(
        (1.0,), min_length=1
    )
    space: dict[str, Annotated[list[Any], Field(min_length=1)]] = {}


class ComputeSettings(SettingsSection):
    """Where and how networks are trained."""

    workers: PositiveInt = 1
    gpus: Annotated[float, Field(ge=0, le=1)] | None = None
    precision: Literal["fastest", "float32"] = "fastest"
    checkpoint_seconds: NonNegativeFloat = 60


class RetrainingSettings(SettingsSection):
    bad_share: float = Field(0.05, ge=0, lt=1)
    least_subjects: int = Field(10, ge=2)
    least_gain: float = Field(0, ge=0, lt=1)


class Settings(MatcherSettings):
    generator: GeneratorSettings = GeneratorSettings()
    compute: ComputeSettings = ComputeSettings()
    protocol: ProtocolSettings = ProtocolSettings()
    report: ReportSettings = ReportSettings()
    sweep: SweepSettings = SweepSettings()
    retraining: RetrainingSettings = RetrainingSettings()

    def resolve_key(self, key: str) -> str:
        return resolve_full_key(key, self.flatten())

    def has_key(self, key: str) -> bool:
        return bool(find_full_keys(key, self.flatten()))

    def apply_overrides(self, overrides: Mapping[str, Any]) -> "Settings":
        """Return a copy with `overrides`, whose keys are nested or dotted, and full or an unambiguous suffix."""
        return update_settings(self, overrides)
