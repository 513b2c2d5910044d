"""The conversion of the gallery's results to tables."""

from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import BaseModel

from hfr_core.results import TabularResult

if TYPE_CHECKING:
    from pandas import DataFrame

Record = dict[str, Any]


class GalleryResult(TabularResult):
    """By default, one row of the result's fields. Its notice and warnings are displayed below the table."""

    _leading_columns: ClassVar[tuple[str, ...]] = ()  # present even if there are no records

    def to_dataframe(self) -> "DataFrame":
        """Return the result as a pandas table. A photo attribute NAME is the column `attributes.NAME`."""
        table = super().to_dataframe()
        return table.reindex(columns=list(dict.fromkeys([*self._leading_columns, *table.columns])))

    def _list_records(self) -> list[Record]:
        return [self.model_dump(exclude={"notice", "warnings", "calibration"})]


def flatten_attributes(model: BaseModel) -> Record:
    """Return the fields of `model`, with a key per attribute. The prefix prevents a collision with another field."""
    record = model.model_dump()
    attributes = record.pop("attributes")
    return record | {f"attributes.{name}": value for name, value in attributes.items()}
