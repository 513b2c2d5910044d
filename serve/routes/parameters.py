"""Query parameters that several routes share, and their limits."""

from typing import Annotated

from fastapi import Query

MAX_CASE_LENGTH = 200
MAX_PAGE_SIZE = 1000
MAX_ROW_NUMBER = 2**31 - 1  # the range of an SQL INTEGER
CASE_DESCRIPTION = "A case reference, for the audit log."

CaseReference = Annotated[str | None, Query(max_length=MAX_CASE_LENGTH, description=CASE_DESCRIPTION)]
PageCursor = Annotated[int, Query(ge=0, le=MAX_ROW_NUMBER, description="The `next` value of the previous page.")]
PageSize = Annotated[int, Query(ge=1, le=MAX_PAGE_SIZE)]
