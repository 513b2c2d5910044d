"""The gallery's public interface, which Python programs, the CLI and the HTTP routes all call."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from hfr_core.compute.mappers import Mapper, map_in_threads
from hfr_core.datasets.manifests import PHOTO, Sample, normalize_subject_id
from hfr_core.datasets.tables import normalize_column_name
from hfr_core.errors import HfrError, RequestError, replace_surrogates
from hfr_core.gallery import DEFAULT_PAGE_SIZE, DEFAULT_TOP_K
from hfr_core.gallery.database.audit_log import Actor
from hfr_core.gallery.database.connection import Database
from hfr_core.gallery.enrollment import Enrolment, enroll_samples
from hfr_core.gallery.erasure import Erasure, Reinstatement, erase_subject, reinstate_subject
from hfr_core.gallery.exclusion import ErasedSubjects
from hfr_core.gallery.probes import list_probe_modalities
from hfr_core.gallery.releases import get_release_directory, get_release_matcher, read_live_state
from hfr_core.gallery.responses import Answer, Batch, Result, Status, Verdict
from hfr_core.gallery.search import Query, Searcher
from hfr_core.gallery.subjects import Subject, SubjectPage, list_subject_page, read_subject
from hfr_core.gallery.verification import verify_probe
from hfr_core.imaging.faces import raise_image_failures
from hfr_core.imaging.sources import ImageInput
from hfr_core.matching.calibration import load_calibration
from hfr_core.matching.inputs import ImageInputs, LandmarkInputs, prepare_images
from hfr_core.storage.workspace import WorkspaceInput, resolve_workspace


@dataclass(frozen=True)
class Gallery:
    """The enrolled subjects and the live release that searches them. Create it with `open_gallery`.

    It is thread-safe. An image is a path, the bytes of a file, a binary file object, a PIL image or an array, and a
    single image can be passed where several are accepted. Every result has `to_dataframe()` and displays in Jupyter.
    """

    database: Database
    searcher: Searcher
    actor: Actor

    def search(
        self,
        images: ImageInputs,
        top_k: int = DEFAULT_TOP_K,
        *,
        case: str | None = None,
        filters: Sequence[str] = (),
        modality: str | None = None,
        landmarks: LandmarkInputs = (),
        cropped: bool = False,
    ) -> Answer:
        """Return the subjects most similar to the one person in `images`, or raise ImageError for an unusable image.

        Args:
            images: One or more probes of the same person. Their scores are averaged.
            top_k: The maximum number of candidates.
            case: The case reference to record in the audit log.
            filters: Conditions on attributes, such as `sex=female` or `age=20..35`. An unknown value excludes nobody.
            modality: The kind of probe, such as `sketch`. One that the model was not trained on causes a warning.
            landmarks: Per image, the pixels `x,y,x,y[,x,y]` of the eyes and mouth, as text or numbers. Default: detect.
            cropped: Whether images without landmarks are already face crops.
        """
        sources, query = prepare_images(images, landmarks, cropped), _create_query(top_k, filters, modality)
        context, (result,) = self.searcher.search_images(self.actor.with_case(case), [sources], query)
        raise_image_failures((result.rejected or "").splitlines())
        return Answer(**{name: getattr(result, name) for name in Result.model_fields}, **dict(context))

    def search_each(
        self,
        images: ImageInputs,
        top_k: int = DEFAULT_TOP_K,
        *,
        case: str | None = None,
        filters: Sequence[str] = (),
        modality: str | None = None,
        landmarks: LandmarkInputs = (),
        cropped: bool = False,
        mapper: Mapper | None = None,
    ) -> Batch:
        """Search with each of `images` separately. An unusable image gets a result with the reason in `rejected`.

        Args:
            images: The probes, each of which may show a different person.
            top_k: The maximum number of candidates.
            case: The case reference to record in the audit log.
            filters: Conditions on attributes, such as `sex=female` or `age=20..35`. An unknown value excludes nobody.
            modality: The kind of probe, such as `sketch`. One that the model was not trained on causes a warning.
            landmarks: Per image, the pixels `x,y,x,y[,x,y]` of the eyes and mouth, as text or numbers. Default: detect.
            cropped: Whether images without landmarks are already face crops.
            mapper: The function that distributes the batches of images. By default, large searches use threads.
        """
        image_groups = [[source] for source in prepare_images(images, landmarks, cropped)]
        query = _create_query(top_k, filters, modality)
        context, results = self.searcher.search_images(self.actor.with_case(case), image_groups, query, mapper)
        return Batch(results=results, **dict(context))

    def verify(
        self,
        image: ImageInput,
        *,
        subject: str | None = None,
        photo: ImageInput | None = None,
        false_match_rate: float | None = None,
        case: str | None = None,
        modality: str | None = None,
        landmarks: LandmarkInputs = (),
        cropped: bool = False,
    ) -> Verdict:
        """Compare `image` with either an enrolled `subject` or a `photo`.

        The result's `match` is None, and a warning gives the reason, if no calibrated threshold applies.

        Args:
            image: The probe.
            subject: The id of an enrolled subject, who gets the score of their best photo.
            photo: A photo that need not be enrolled.
            false_match_rate: The highest acceptable rate for this decision, between 0 and 1. The default is 0.001
                per photo, or the lowest calibrated rate if that is higher.
            case: The case reference to record in the audit log.
            modality: The kind of probe, such as `sketch`. One that the model was not trained on gets no decision.
            landmarks: One `x,y,x,y[,x,y]` (eyes, mouth) for `image`, and a second one if `photo` is given.
            cropped: Whether images without landmarks are already face crops.
        """
        if (subject is None) == (photo is None):
            raise RequestError("Give either a subject or a photo to compare the image with.")
        probe, *photos = prepare_images([image] if photo is None else [image, photo], landmarks, cropped)
        against = photos[0] if subject is None else str(subject)
        return verify_probe(self.database, self.actor.with_case(case), probe, against, false_match_rate, modality)

    def enroll(
        self,
        subject: str,
        images: ImageInputs,
        attributes: Mapping[str, str] | None = None,
        *,
        case: str | None = None,
        landmarks: LandmarkInputs = (),
        cropped: bool = False,
        mapper: Mapper = map_in_threads,
    ) -> Enrolment:
        """Add photos of one subject. An unusable photo is listed in the result's `rejected`.

        Args:
            subject: The id of a new or an enrolled subject.
            images: The photos. Enrolling the same file again updates its landmarks and attributes.
            attributes: The values for filters, by name, stored with each photo. An empty value deletes an attribute.
            case: The case reference to record in the audit log.
            landmarks: Per image, the pixels `x,y,x,y[,x,y]` of the eyes and mouth, as text or numbers. Default: detect.
            cropped: Whether images without landmarks are already face crops.
            mapper: The function that distributes the batches of images.
        """
        normalized_attributes = {
            normalize_column_name(name): str(value).strip()
            for name, value in (attributes or {}).items()
            if name.strip()
        }
        samples = [
            Sample(source, normalize_subject_id(str(subject)), PHOTO, None, normalized_attributes)
            for source in prepare_images(images, landmarks, cropped)
        ]
        return enroll_samples(self.database, self.actor.with_case(case), samples, mapper)

    def erase(self, subject: str, *, case: str | None = None) -> Erasure:
        """Irreversibly delete a subject's photos, templates and cached training data, and block its id.

        The result lists the models and backups that still contain the subject.

        Args:
            subject: The subject's id. An unknown id raises NotFoundError.
            case: The case reference to record in the audit log.
        """
        return erase_subject(self.database, self.actor.with_case(case), str(subject))

    def reinstate(self, subject: str, *, case: str | None = None) -> Reinstatement:
        """Allow an erased subject to be enrolled and trained on again. The erased data is not restored.

        Args:
            subject: The erased id.
            case: The case reference to record in the audit log.
        """
        return reinstate_subject(self.database, self.actor.with_case(case), str(subject))

    def subject(self, subject: str, *, case: str | None = None) -> Subject:
        """Return one subject's photos with their landmarks and attributes.

        Args:
            subject: The subject's id. An unknown id raises NotFoundError.
            case: The case reference to record in the audit log.
        """
        return read_subject(self.database, self.actor.with_case(case), str(subject))

    def subjects(self, after: int = 0, limit: int = DEFAULT_PAGE_SIZE, *, case: str | None = None) -> SubjectPage:
        """Return one page of subjects, in order of enrollment.

        Args:
            after: The `next` value of the previous page, or 0 for the first page.
            limit: The maximum number of subjects.
            case: The case reference to record in the audit log.
        """
        return list_subject_page(self.database, self.actor.with_case(case), after, limit)

    def status(self) -> Status:
        """Return the live release, its calibration and warnings, and the gallery's size."""
        workspace, (release, state) = self.database.workspace, read_live_state(self.database)
        matcher, calibration = get_release_matcher(workspace, release), None
        warnings = matcher.warnings + ErasedSubjects.read(self.database).get_warnings(matcher)
        try:
            calibration = load_calibration(get_release_directory(workspace, release), release)
        except HfrError as error:
            warnings.append(replace_surrogates(str(error)))
        return Status(
            release=release,
            next=state.next,
            previous=state.earlier[-1] if state.earlier else None,
            gallery_size=state.gallery_size,
            modalities=list_probe_modalities(matcher),
            synthetic=matcher.training.synthetic,
            calibration=calibration,
            false_match_rates=sorted(calibration.usable_rates, reverse=True) if calibration else [],
            warnings=warnings,
        )


def open_gallery(workspace: WorkspaceInput = None) -> Gallery:
    """Open a gallery, and create or migrate its database if necessary.

    Args:
        workspace: The workspace directory; by default HFR_WORKSPACE. The server variables, such as HFR_GALLERY_URL,
            apply to any directory.
    """
    database = Database(resolve_workspace(workspace))
    return Gallery(database, Searcher(database), Actor.from_system_user())


def _create_query(top_k: int, filters: Iterable[str], modality: str | None) -> Query:
    return Query(operator.index(top_k), [filters] if isinstance(filters, str) else list(filters), modality)
