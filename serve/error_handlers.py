"""Conversion of library and validation errors to JSON responses of the form `{"detail": message}`."""

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse

from hfr_core.errors import HfrError, NotFoundError, RequestError, replace_surrogates

MISSING_FILE_MESSAGE = "Send a file in a multipart form, as curl does with -F image=@FILE"


def add_error_handlers(app: FastAPI) -> None:
    app.exception_handler(HfrError)(_handle_library_error)
    app.exception_handler(OSError)(_handle_library_error)
    app.exception_handler(RequestValidationError)(_handle_validation_error)


async def _handle_library_error(request: Request, error: Exception) -> JSONResponse:
    match error:
        case NotFoundError():
            status = 404
        case RequestError():
            status = 422
        case _:  # the workspace is at fault, not the request
            status = 503
    return _build_error_response(str(error), status)


async def _handle_validation_error(request: Request, error: RequestValidationError) -> JSONResponse:
    """Respond with one sentence for each invalid field."""
    # `loc` is (source, field, index...), or only ("body",) if the whole body is invalid.
    errors_by_field = {str(field_error["loc"][:2][-1]): field_error for field_error in error.errors()}
    sentences = []
    for field, field_error in errors_by_field.items():
        is_file_missing = field in ("image", "body") and field_error["type"] != "too_long"
        sentences.append(f"{field}: {MISSING_FILE_MESSAGE if is_file_missing else field_error['msg']}.")
    return _build_error_response(" ".join(sentences), 422)


def _build_error_response(message: str, status: int) -> JSONResponse:
    return JSONResponse({"detail": replace_surrogates(message)}, status)
