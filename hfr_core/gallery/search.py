"""Runs a search from images to candidate lists, and records it in the audit log."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hfr_core.compute.mappers import Mapper
from hfr_core.errors import RequestError, replace_surrogates
from hfr_core.gallery import DEFAULT_TOP_K
from hfr_core.gallery.attributes.columns import Attribute
from hfr_core.gallery.attributes.filters import parse_filter
from hfr_core.gallery.database.audit_log import Actor, append_audit_entries
from hfr_core.gallery.database.schema import read_state
from hfr_core.gallery.probes import embed_probes, get_modality_warnings, get_outlier_warnings
from hfr_core.gallery.ranking import Ranker
from hfr_core.gallery.releases import get_release_matcher, read_live_state
from hfr_core.gallery.responses import Filtered, ProbeResult
from hfr_core.imaging.sources import ImageSource


@dataclass(frozen=True)
class Query:
    top_k: int = DEFAULT_TOP_K
    filters: Sequence[str] = ()
    modality: str | None = None


class Searcher(Ranker):
    """Adds the audited queries to `Ranker`. No result is returned before its audit entry is committed."""

    def search_images(
        self, actor: Actor, image_groups: Sequence[Sequence[ImageSource]], query: Query, mapper: Mapper | None = None
    ) -> tuple[Filtered, list[ProbeResult]]:
        """Return the shared context, and one result for each of `image_groups`. A group shows one person."""
        if query.top_k < 1 or not (image_groups and all(image_groups)):
            raise RequestError("A search needs at least one image, and a top_k of at least 1.")
        for text in query.filters:  # report a syntax error before any image is embedded
            parse_filter(text)
        ranking = None
        while ranking is None:  # repeated if another release goes live during the search
            release, state = read_live_state(self.database)
            matcher = get_release_matcher(self.database.workspace, release)
            reference, calibration_warnings = self._load_reference(release, state)
            probes = embed_probes(matcher, reference, image_groups, mapper)
            templates = np.array([probe.template for probe in probes if probe.template is not None], np.float32)
            ranking = self.rank_templates(release, templates, query.top_k, query.filters)
        candidate_lists = iter(ranking.candidates)
        results = [
            ProbeResult(
                candidates=[] if probe.rejection else next(candidate_lists),
                probes=probe.digests,
                image=probe.name,
                rejected=probe.rejection,
                out_of_distribution=bool(probe.outlier_names),
            )
            for probe in probes
        ]
        context = Filtered(
            release=release,
            gallery_size=ranking.gallery_size,
            case=actor.case,
            warnings=[
                *matcher.warnings,
                *get_modality_warnings(matcher, query.modality),
                *calibration_warnings,
                *get_outlier_warnings(reference, probes),
                *ranking.warnings,
            ],
            filters=list(map(replace_surrogates, query.filters)),
            excluded=ranking.excluded_count,
            exclusions=ranking.exclusions,
        )
        self._record_search(actor, query, context, image_groups, results)
        return context, results

    def list_attributes(self, actor: Actor) -> list[Attribute]:
        """Return the name, inferred type and values of each attribute that a filter can use."""
        with self._attributes.lock, self.database.begin_read() as connection:
            self._attributes.refresh(connection, read_state(connection))
            attributes = self._attributes.describe_attributes()
        with self.database.begin_write(increment_revision=False) as connection:
            append_audit_entries(connection, actor, "list_attributes", None, {"attribute_count": len(attributes)})
        return attributes

    def _record_search(
        self,
        actor: Actor,
        query: Query,
        context: Filtered,
        image_groups: Sequence[Sequence[ImageSource]],
        results: Sequence[ProbeResult],
    ) -> None:
        details = [
            {
                "probes": result.probes,
                "landmarks": [image.landmarks for image in images],
                "top_k": query.top_k,
                "filters": context.filters,
                "modality": query.modality and replace_surrogates(query.modality),
                "gallery_size": context.gallery_size,
                "excluded": context.excluded,
                "refused": bool(result.rejected),
                "candidates": [[candidate.subject, candidate.score] for candidate in result.candidates],
            }
            for images, result in zip(image_groups, results, strict=True)
        ]
        with self.database.begin_write(increment_revision=False) as connection:
            append_audit_entries(connection, actor, "search", context.release, *details)
