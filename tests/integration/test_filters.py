"""Attribute types and filters."""

from datetime import date, timedelta
from random import Random

import numpy as np
import pytest

from hfr_core import HfrError
from hfr_core.datasets.manifests import select_photos
from hfr_core.gallery.attributes.columns import Column
from hfr_core.gallery.attributes.filters import MISMATCH, combine_verdicts, evaluate_filter, parse_filter
from tests.support.commands import HfrCommand
from tests.support.galleries import list_candidate_ids, read_audit_log
from tests.support.images import format_landmarks

sqlite_only = pytest.mark.parametrize("workspace", ["sqlite"], indirect=True)
DATE_FORMATS = (
    "%Y-%m-%d|%Y-%m-%d 00:00:00|%Y-%m-%dT23:15:00.123Z|%Y-%m-%dT08:15:00+01:00|%Y%m%d|%Y%m%dT101500|%d%m%Y|%d%m%y"
    "|%y%m%d|%Y/%m/%d|%Y. %m. %d.|%d.%m.%Y|%d. %m. %Y|%d/%m/%Y|%m/%d/%Y|%-m/%-d/%Y 1:05 PM|%d-%m-%Y|%d.%m.%y"
    "|%m/%d/%y|%d-%b-%y|%d%b%Y|%-d %B %Y|%B %-d, %Y|%a, %d %b %Y 10:00:00 GMT|%Y年%m月%d日"
)


def build_column(texts):
    column = Column(len(texts))
    column.set_texts(np.arange(len(texts)), texts)
    return column


def filter_texts(texts, *filters):
    column = build_column(texts)
    verdicts = combine_verdicts([evaluate_filter(parse_filter(text), column) for text in filters])
    return [text for text, verdict in zip(texts, verdicts[column.codes], strict=True) if verdict != MISMATCH]


@pytest.mark.parametrize("date_format", DATE_FORMATS.split("|"))
def test_date_filters_equal_date_comparison(date_format):
    low, high, rng = date(1980, 3, 7), date(1989, 11, 2), Random(0)
    days = [date(1975, 1, 1) + timedelta(rng.randrange(9000)) for _ in range(200)]
    days += [end + timedelta(offset) for end in (low, high) for offset in (-1, 0, 1)]
    texts = [day.strftime(date_format) for day in days]
    assert build_column(texts).get_profile().type == "date"
    for filters, predicate in [
        ([f"x={low}..{high}"], lambda day: low <= day <= high),
        ([f"x>{low}", f"x<{high}"], lambda day: low < day < high),
        ([f"x>={low}", f"x<={high}"], lambda day: low <= day <= high),
        (["x=1980..1989"], lambda day: 1980 <= day.year <= 1989),
        (["x=1980-1989"], lambda day: 1980 <= day.year <= 1989),
        (["x>1980"], lambda day: day.year > 1980),
        (["x=March 1980"], lambda day: (day.year, day.month) == (1980, 3)),
    ]:
        assert filter_texts(texts, *filters) == [day.strftime(date_format) for day in days if predicate(day)], filters


@pytest.mark.parametrize(
    ("filters", "retained", "excluded"),
    [
        ("x=1980-01-01..1989-12-31", "1984-03-07|19840307|07.03.1984|1984|1984.0|c. 1970", "1955|1955-11-23"),
        ("x=1984-03-20", "1984|1984-03|03.1984|3/1984|198403|Mar-84|März 1984|1980s", "1984-04|1984-03-19|1970s"),
        ("x=1984-03-20", "00.00.1984|??.03.1984|19840000|1980-1985|9999-12-31|0000-00-00", "00.04.1984|1985-1990"),
        ("x=1984-03-07", "7th of March 1984|7 mars 1984|1984-01-01 - 1984-06-30", "1984-04-01..1984-06-30"),
        ("x=0..1975", "1955|1975", "1976"),
        ("x=1984-03", "07/03/1984|03/07/1984", "04/07/1984"),  # ambiguous order
        ("x=1984-03", "07/03/1984", "03/07/1984|23/11/1984"),  # day first
        ("x=1984-03", "03/07/1984", "07/03/1984|11/23/1984"),  # month first
        ("x=1984-03", "07/03/1984|03/07/1984", "23/11/1984|11/23/1984"),  # conflicting orders
        ("x=07.03.1984", "1984-03-07|1984-07-03", "1984-05-05"),
        ("x=07.03.1984", "07.03.1984", "03.07.1984|23.11.1955"),
        ("x=1920..1929", "23.03.24", "23.03.84"),
        ("x=2020..2029", "23.03.24", "23.03.84"),
        ("x>2020-01-01T10:00", "2020-01-01 11:00", "2019-12-31 11:00"),
        ("x=20-35", "20|35|30-45|30 \u2013 45|adult|1,500|60+", "19,5|36|36-45"),
        ("x=1,5", "1.5|1,50", "15|1"),
        ("x=-5..-1", "-3|\u22122", "0|3"),
        ("x>30", "30.5|25-31", "30|20-30"),
        ("x=..20 x=60..", "20|60", "21|59"),
        ("x=1700..1950", "1750|1820|1910", "1650|1990"),
        ("x=101020..101110", "101020|101025|101105", "104599|105599"),  # serial numbers, some valid as dates
        ("x=100000..105000", "101020|101025|101105", "121212|111111"),
        ("x>10102020", "10112010|11012015", "10101999"),
        ("x=2019-4471", "2019-4471", "2019-4472|2020-3000|2019-0012"),
        ("x=007", "007", "7|12B|A"),
        ("x=007", "007", "7|101|102|103|12B"),
        ("x=Dark\xa0Brown", "dark brown|dark\xa0brown|Dark  brown |dark\u200b brown|\uff44ark\tbrown", "brown"),
        ("x=caf\xe9", "cafe\u0301|CAF\xc9", "tea"),
        ("x=female", "Female|F|f.|not recorded|Not Stated|N/A|#N/A|(unknown)|--|unspecified|", "male|M|none"),
        ("x=f", "F|female", "M|male"),
        ("x=12b", "12B", "1|12|b"),
        ("x=scar", "Scar", "scar on left cheek|tattoo"),
        ("x~scar x~mole", "scar|Scar on left cheek|two moles|unknown", "tattoo|none"),
        ("x=a=b<c", "a=b<c", "a"),
    ],
)
def test_filter_keeps_exactly_the_expected_values(filters, retained, excluded):
    assert filter_texts(f"{retained}|{excluded}".split("|"), *filters.split(" ")) == retained.split("|")


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ("1984|1955|c. 1970", ("date", True, None)),
        ("1984-03-07|c. 1970|?|?", ("date", False, None)),
        ("07.03.1984|23.11.1955", ("date", False, "day_first")),
        ("03/07/1984|11/23/1955", ("date", False, "month_first")),
        ("07.03.1984|1955", ("date", False, "ambiguous")),
        ("03.03.1984|1955-11-23", ("date", False, None)),
        ("31|30-45|1,5|adult", ("number", True, None)),
        ("101020|101021|101105|101110|104599|105599", ("number", True, None)),
        ("100000|120000|85000", ("number", True, None)),
        ("<18|18-25|60+", ("number", True, None)),
        ("0-1000|1000-2000|2000-3000", ("number", True, None)),
        ("2019-4471|2020-5120|17", ("text", False, None)),
        ("007|012|101", ("text", False, None)),
        ("12B|A|7", ("text", False, None)),
    ],
)
def test_type_is_inferred_by_majority(texts, expected):
    attribute = build_column(texts.split("|")).describe_attribute("x")
    assert (attribute.type, attribute.numeric, attribute.date_order) == expected


def test_removed_values_do_not_affect_the_type():
    column = build_column(["a", "b", "7"])
    assert column.get_profile().type == "text"
    column.set_texts(np.arange(2), ["", ""])
    assert (column.get_profile().type, column.describe_attribute("x").values) == ("number", ["7"])


@pytest.mark.parametrize(
    ("texts", "invalid_filters"),
    [
        ("31|45", "x|x=|x~ |=3|x=..|x=old|x=9..1|x=35-20|x=>9|x<1..2|x=1..2..3|x=1984-03-07|x>a|x=1,500|x>40 & x<30"),
        ("1984-03-07|1955", "x=84|x=80..89|x=1984-02-30|x=1984-13|x=1989..1980|x=1980..soon|x<yesterday"),
        ("red|brown", "x>3|x<red|x=1..5|x=170-180|x==red|x=a..z"),
    ],
)
def test_uninterpretable_filter_raises(texts, invalid_filters):
    for filters in invalid_filters.split("|"):
        with pytest.raises(HfrError):
            filter_texts(texts.split("|"), *filters.split(" & "))


def test_attribute_name_may_contain_an_operator():
    assert parse_filter("Age>18=Yes", ["age>18"]) == ("age>18", "=", "yes")


@sqlite_only
def test_excluded_values_are_in_answer_but_not_in_audit_log(gallery, workspace, fold):
    photos, probe = select_photos(fold.test), fold.test[2]
    marks = ["scar", "Tattoo", "Tattoo", "scar on left cheek", "not recorded", "mole"]
    for index, photo in enumerate(photos[:12]):  # two photos per subject
        gallery.enroll(photo.subject, photo.image, {"marks": marks[index // 2], "date\xa0of birth": "07.03.1984"})
    gallery.enroll(photos[11].subject, photos[11].image, {"marks": "scar"})

    answer = gallery.search(probe.image, filters=["marks=scar", "date of birth=1984-07"])
    assert {photo.subject for photo in photos} - set(list_candidate_ids(answer)) == {
        photos[index].subject for index in (2, 4, 6)
    }
    values = [{"value": "scar on left cheek", "subject_count": 1}, {"value": "Tattoo", "subject_count": 2}]
    assert answer.model_dump()["exclusions"] == [{"attribute": "marks", "values": values, "unlisted_value_count": 0}]
    assert "marks~scar keeps them" in answer.warnings[1]
    assert "day and month in date_of_birth is ambiguous" in answer.warnings[2]
    arguments = ("search", probe.image.path, "--landmarks", format_landmarks(probe), "--filter", "marks~scar")
    assert "Excluded by marks: 'Tattoo' (2)." in HfrCommand(workspace.root)(*arguments).stdout
    assert not any(text in str(read_audit_log(gallery)).lower() for text in ("tattoo", "cheek"))


@sqlite_only
def test_excluded_values_are_bounded_and_partial_matches_come_first(gallery, fold, monkeypatch):
    monkeypatch.setattr("hfr_core.gallery.attributes.cache.MAX_LISTED_VALUES", 2)
    for photo, marks in zip(select_photos(fold.test)[::2], ["mole", "mole", "a", "b", "old scars"], strict=False):
        gallery.enroll(photo.subject, photo.image, {"marks": marks})
    (exclusion,) = gallery.search_each(fold.test[2].image, filters=["marks=scar"]).exclusions
    assert ([excluded.value for excluded in exclusion.values], exclusion.unlisted_value_count) == (
        ["old scars", "mole"],
        2,
    )
