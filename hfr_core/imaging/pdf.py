"""Rendering of a single-page PDF, as scanners write it, at the resolution of its embedded image."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from PIL import Image

from hfr_core.errors import ImageError

VECTOR_PAGE_SIDE = 2400  # pixels along the long side of a page without a large embedded image
MIN_IMAGE_COVERAGE = 0.02  # the fraction of the page that an image must cover to set the resolution
_PDFIUM_LOCK = threading.Lock()  # PDFium is not thread-safe


def is_pdf(content: bytes) -> bool:
    return content.startswith(b"%PDF-")


def is_pdf_name(name: str) -> bool:
    return name.lower().endswith(".pdf")


def measure_page(content: bytes, max_pixels: int) -> tuple[tuple[int, int], bool]:
    """Return the page's (width, height), and whether all its images have one bit per pixel.

    The size is at the resolution of the densest image, so that landmarks measured on a scan stay valid. It is limited
    to `max_pixels`.
    """
    from pypdfium2.raw import FPDF_PAGEOBJ_IMAGE

    with _open_page(content) as page:
        (width, height), densities, depths = page.get_size(), [], set()
        for image in page.get_objects([FPDF_PAGEOBJ_IMAGE]):
            if (pixel_count := math.prod(image.get_px_size())) > max_pixels:
                raise Image.DecompressionBombError
            if (area := _compute_area(image)) >= MIN_IMAGE_COVERAGE * width * height:
                densities.append(pixel_count / area)
                depths.add(image.get_metadata().bits_per_pixel)
    density = max(densities, default=(VECTOR_PAGE_SIDE / max(width, height)) ** 2)
    scale = math.sqrt(min(density, 0.99 * max_pixels / (width * height)))
    return (max(1, round(scale * width)), max(1, round(scale * height))), depths == {1}


def render_page(content: bytes, width: int) -> Image.Image:
    with _open_page(content) as page:
        bitmap = page.render((width - 0.01) / page.get_width(), rev_byteorder=True)  # PDFium rounds the size up
        try:
            return bitmap.to_pil()  # a copy
        finally:
            bitmap.close()


def _compute_area(page_object: Any) -> float:
    """Return the area on the page. An image is a unit square under its matrix and those of its enclosing forms."""
    matrix = page_object.get_matrix()
    return abs(matrix.a * matrix.d - matrix.b * matrix.c) * (
        _compute_area(page_object.container) if page_object.container else 1
    )


@contextmanager
def _open_page(content: bytes) -> Iterator[Any]:
    import pypdfium2

    with _PDFIUM_LOCK:
        try:
            document = pypdfium2.PdfDocument(content)
        except pypdfium2.PdfiumError as error:
            if error.err_code != pypdfium2.raw.FPDF_ERR_PASSWORD:
                raise
            raise ImageError("the PDF needs a password; save it without one") from None
        with document:
            if len(document) > 1:
                raise ImageError(f"the PDF has {len(document)} pages; save the page with the face as a separate file")
            yield document[0]
