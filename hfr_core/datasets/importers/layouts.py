"""The file naming conventions of known datasets, and user-defined path patterns."""

import re
from typing import NamedTuple

from hfr_core.datasets.manifests import PHOTO
from hfr_core.errors import HfrError

PATH_LIST_NAMES = r"(train|test)_\w+_paths\.txt"
IIITD_PREFIX = r"(?:[ps](?=\d+$|\d{3}a\d))?"  # of p1, s1 and FG-NET's s001A02, but not of LFW's Sam_Mendes_0001


class Layout(NamedTuple):
    """How a dataset names its files. The regular expressions match the end of a lower-case path without its suffix."""

    example: str
    images: list[tuple[str, str]]  # pairs of a modality, or a format string for it, and a regular expression
    subject: str  # a format string over the regular expression's groups
    lists: str = ""  # a regular expression for the names of the protocol's list files
    attributes: tuple[str, ...] = ()  # groups that become columns
    preferred_keyword: str = ""  # a word in the path of the copy to use, if the dataset has an image twice
    max_training_subjects: int | None = None  # applies if only the test set is listed


LAYOUTS = {
    "cufs": Layout(
        "f-039-01.jpg with f-039-01-sz1.jpg or F2-039-01-sz1.jpg",
        [(PHOTO, r"(?P<sex>[fm]1?)(?P<n>-\d+-\d+)"), ("sketch", r"(?P<sex>[fm]1?)2?(?P<n>-\d+-\d+)-sz1")],
        "{sex}{n}",
        preferred_keyword="cropped",
    ),
    "fs2k": Layout(
        "photo/photo1/image0001.jpg with sketch/sketch1/sketch0001.jpg",
        [(PHOTO, r"photo(?P<part>\d)/image(?P<n>\d+)"), ("sketch", r"sketch(?P<part>\d)/sketch(?P<n>\d+)")],
        "fs2k-{part}-{n}",
        lists=r"anno_(train|test)\.json",
    ),
    "casia": Layout(
        "s1/VIS/00001/001.jpg with s1/NIR/00001/001.bmp",
        [("{modality}", r"(?P<session>s\d)/(?P<modality>vis|nir)/(?P<n>\w+)/[^/]+")],
        "casia-{n}",
        lists=r"(vis_train|nir_train|vis_gallery|nir_probe)_\d+\.txt",
        attributes=("session",),
    ),
    "oulu": Layout(
        "VL/Strong/P001/Anger/000.jpeg with NI/Strong/P001/Anger/000.jpeg",
        [
            (modality, directory + r"/(?P<lighting>strong|weak|dark)/(?P<n>p\d+)/(?P<expression>\w+)/[^/]+")
            for modality, directory in ((PHOTO, "vl"), ("nir", "ni"))
        ],
        "oulu-{n}",
        lists=PATH_LIST_NAMES,
        attributes=("lighting", "expression"),
        max_training_subjects=20,
    ),
    "buaa": Layout(
        "1/1.bmp with 1/2.bmp",
        [(PHOTO, r"(?P<n>\d+)/\d?[13579]"), ("nir", r"(?P<n>\d+)/\d?[02468]")],
        "buaa-{n}",
        lists=PATH_LIST_NAMES,
    ),
    "cufsf": Layout(
        "00001fb010_930831.tif with 00001.jpg",
        [(PHOTO, r"(?P<n>\d{5})[a-z_]\w+"), ("sketch", r"(?P<n>\d{5})")],
        "feret-{n}",
        lists=r"feret_filenames\.txt",
        preferred_keyword="original",  # which its landmarks are for
    ),
    "iiitd": Layout(
        "Viewed sketch database/PART/photo/p1.jpg with Viewed sketch database/PART/sketch/s1.jpg",
        [("{modality}", rf"viewed[^/]*/(?P<part>[^/]+)/(?P<modality>photo|sketch)/{IIITD_PREFIX}(?P<n>[^/]+)")],
        "iiitd-{part}-{n}",
        attributes=("part",),
    ),
}


class PathPattern(NamedTuple):
    """A user-defined pattern, such as `{modality}/{subject}_*.jpg` or `photo=mugshots/{subject}.jpg`."""

    text: str
    modality: str | None
    greedy_regex: re.Pattern[str]  # fields match as much as possible, and wildcards as little
    lazy_regex: re.Pattern[str]

    @classmethod
    def parse(cls, text: str) -> "PathPattern":
        modality, path = re.fullmatch(r"(?:(\w+)=)?(.*)", text, re.DOTALL).groups()  # type: ignore[union-attr]
        try:
            greedy_regex, lazy_regex = (
                re.compile(_translate_pattern(path, lazy_suffix), re.IGNORECASE) for lazy_suffix in ("", "?")
            )
        except re.error as error:
            raise HfrError(f"The pattern {text} cannot be read: {error.msg}.") from None
        if "subject" not in greedy_regex.groupindex or bool(modality) == ("modality" in greedy_regex.groupindex):
            raise HfrError(
                f"The pattern {text} needs {{subject}}, and either {{modality}} or a prefix such as photo= or sketch=."
            )
        return cls(text, modality, greedy_regex, lazy_regex)

    def match_fields(self, path: str) -> dict[str, str] | None:
        """Return the subject, the modality and any attributes in `path`, or None if it does not match."""
        match, lazy_match = self.greedy_regex.fullmatch(path), self.lazy_regex.fullmatch(path)
        if not (match and lazy_match and match["subject"]):
            return None
        if match["subject"] != lazy_match["subject"]:
            raise HfrError(
                f"The subject of {path} could be {lazy_match['subject']!r} or {match['subject']!r}. Specify a "
                "regular expression: {subject:[^_]+} stops at the first underscore, and {subject:[^/]+} at the last."
            )
        return {"modality": self.modality or ""} | {
            name: value for name, value in match.groupdict().items() if value and name != "path"
        }


def _translate_pattern(pattern: str, lazy_suffix: str) -> str:
    def translate_token(token: re.Match[str]) -> str:
        if name := token["name"]:
            return f"(?P<{name.lower()}>{token['expression'] or f'[^/]+{lazy_suffix}'})"
        return {"**/": "(?:.*/)?", "*": "[^/]*" if lazy_suffix else "[^/]*?", "\\": "/"}.get(token[0]) or re.escape(
            token[0]
        )

    field_regex = r"\{(?P<name>\w+)(?::(?P<expression>(?:[^{}]|\{[\d,]+\})+))?\}"
    return re.sub(rf"{field_regex}|\*\*/|.", translate_token, pattern.removeprefix("./"))
