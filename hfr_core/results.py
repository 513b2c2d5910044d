"""The base class of the results that the Python API returns."""

from html import escape
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

if TYPE_CHECKING:
    from pandas import DataFrame


class TabularResult(BaseModel):
    def to_dataframe(self) -> "DataFrame":
        """Return the result's records as a pandas table."""
        from pandas import DataFrame

        return DataFrame(self._list_records())

    def _list_records(self) -> list[dict[str, Any]]:
        """By default, the result is one record."""
        return [self.model_dump()]

    def _list_notes(self) -> list[str]:
        """Return the text that must accompany the table, such as warnings."""
        return [*filter(None, [getattr(self, "notice", None)]), *getattr(self, "warnings", ())]

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{escape(note)}</p>" for note in self._list_notes())
        # The class names stop MathJax from interpreting dollar signs in subject ids.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.to_dataframe().to_html(max_rows=60)}{notes}</div>'
