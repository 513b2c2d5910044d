"""Evaluation of external scores and embeddings, against NumPy and scikit-learn. No image file exists."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import top_k_accuracy_score
from sklearn.metrics.pairwise import cosine_similarity

from hfr_core import HfrError, build_splits, evaluate_embeddings, evaluate_scores

SUBJECT_COUNT = 20


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HFR_WORKSPACE", str(tmp_path / "workspace"))


@pytest.fixture
def rows():
    """Two photos and a sketch per subject, in random order."""
    images = [
        (f"{kind}/{n}-{index}.png", n, kind)
        for n in range(SUBJECT_COUNT)
        for index, kind in enumerate(["photo", "photo", "sketch"])
    ]
    return pd.DataFrame(images, columns=["path", "subject", "modality"]).sample(
        frac=1, random_state=0, ignore_index=True
    )


@pytest.fixture
def vectors(rows):
    random = np.random.default_rng(0)
    return 1.5 * random.normal(size=(SUBJECT_COUNT, 8))[rows.subject] + random.normal(size=(len(rows), 8))


@pytest.fixture
def scores(rows, vectors):
    matrix = pd.DataFrame(cosine_similarity(vectors), rows.path.rename("probe"), rows.path.rename("gallery"))
    return matrix.loc[list(rows.modality != "photo"), list(rows.modality == "photo")].stack().reset_index(name="score")


def compute_rank_1(scores):
    subjects = scores.gallery.str.extract(r"/(\d+)-", expand=False).astype(int)
    matrix = scores.groupby([scores.probe, subjects]).score.max().unstack()
    return top_k_accuracy_score(matrix.index.str.extract(r"/(\d+)-", expand=False).astype(int), matrix.values, k=1)


def test_scores_match_scikit_learn(rows, scores):
    report = evaluate_scores(scores, rows)
    assert 0.2 < report.metrics["rank_1"] == compute_rank_1(scores) < 0.9
    assert (report.caption, report.failures, report.folds[0].matcher) == ("20 probes, gallery of 20", [], None)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("indexed.csv", lambda table, path: table.to_csv(path)),
        ("german.csv", lambda table, path: table.to_csv(path, sep=";", decimal=",", index=False, encoding="utf-8-sig")),
        ("utf16.tsv", lambda table, path: table.rename(columns=str.title).to_csv(path, sep="\t", encoding="utf-16")),
        ("titled.csv", lambda table, path: path.write_text("My scores\n\n" + table.to_csv(index=False))),
        ("spaced.csv", lambda table, path: path.write_text(table.to_csv(index=False).replace(",", ", "))),
        (
            "trailing.csv",
            lambda table, path: path.write_text(table.to_csv(index=False).replace("\n", ",\r\n") + ",,,\n"),
        ),
        ("windows.csv", lambda table, path: path.write_text(table.to_csv(index=False).replace("/", "\\"))),
        ("absolute.csv", lambda table, path: table.assign(probe=f"{path.parent}/data/" + table.probe).to_csv(path)),
        ("savetxt.csv", lambda table, path: np.savetxt(path, table, "%s", ",", header="probe,gallery,score")),
        ("one-fold.csv", lambda table, path: table.assign(fold=0).to_csv(path)),
        ("twice.csv", lambda table, path: pd.concat([table, table]).to_csv(path)),
        ("indexed.parquet", lambda table, path: table.set_index(["probe", "gallery"]).to_parquet(path)),
        ("book.xlsx", lambda table, path: table.to_excel(path)),
    ],
)
def test_score_file_variants_give_same_metrics(name, save, rows, scores, tmp_path):
    (tmp_path / "data").mkdir()
    rows.to_csv(tmp_path / "data/manifest.csv")
    save(scores, tmp_path / name)
    assert evaluate_scores(name, "data/manifest.csv").metrics == evaluate_scores(scores, rows).metrics


def test_unscored_probe_and_mate_are_misses(rows, scores):
    scores.loc[scores.probe == "sketch/0-2.png", "score"] = np.nan
    report = evaluate_scores(scores[~scores.gallery.str.startswith("photo/1-")], rows, {"ranks": [100]})
    assert report.metrics["rank_100"] == 18 / 20
    assert {image.path.rpartition("/")[2] for image in report.failures} == {"0-2.png", "1-0.png", "1-1.png"}


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table[1:], r"lacks 1 score\(s\) in fold 1"),
        (lambda table: table.rename(columns={"probe": "gallery", "gallery": "probe"}), "no score of a test probe"),
        (lambda table: table.assign(probe=table.probe.str.removeprefix("sketch/")), "is in no manifest"),
        (lambda table: pd.concat([table, table[:1].assign(score=9)]), "different scores"),
        (lambda table: table.assign(score="high"), "must hold numbers"),
        (lambda table: table.assign(score=-np.inf), "infinite"),
        (lambda table: table.drop(columns="score"), "columns probe, gallery, score"),
        (lambda table: pd.concat([table.assign(fold=1), table.assign(fold=2)]), "folds 1, 2, but the protocol has 1"),
        (lambda table: table.assign(score=(2000 * table.score).map("{:,.0f}".format)), "may separate thousands"),
        (lambda table: "scores.csv.gz", "is compressed"),
        (lambda table: table[:0], "no score of a test probe"),
    ],
)
def test_invalid_scores_raise_error(corrupt, message, rows, scores):
    with pytest.raises(HfrError, match=message):
        evaluate_scores(corrupt(scores), rows)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda table: table.assign(score=1 - table.score), "negate distances"),
        (lambda table: table.assign(score=1), "100% of the mates tie"),
        (lambda table: table[table.probe < "sketch/5"], "5 test image(s) have no score"),
    ],
)
def test_suspect_scores_cause_one_warning(transform, message, rows, scores, caplog):
    report = evaluate_scores(transform(scores), rows)
    assert [message in warning for warning in report.warnings] == [True]
    assert message in caplog.text
    assert message in report._repr_html_()
    assert evaluate_scores(scores, rows).warnings == []


def test_fold_column_selects_scores_of_each_split(rows, scores):
    splits = build_splits(rows, {"splits": 2})
    table = pd.concat([scores.assign(fold=1.0), scores.assign(fold=2.0, score=0)])
    report = evaluate_scores(table, rows, splits=splits)
    subjects = "|".join(splits.query("fold == '1' and split == 'test'").subject)
    in_fold = scores[scores.probe.str.contains(f"/(?:{subjects})-") & scores.gallery.str.contains(f"/(?:{subjects})-")]
    assert [fold.metrics["rank_1"] for fold in report.folds] == [compute_rank_1(in_fold), 0]


def test_baseline_with_random_splits_is_paired(rows, scores, vectors):
    baseline = evaluate_embeddings(vectors, rows, splits=build_splits(rows))
    report = evaluate_scores(scores, rows, against=baseline)
    assert (len(report.folds), set(report.comparison.differences.values())) == (5, {0})


def test_unmated_probes_and_distractors_apply(rows, scores, vectors, tmp_path):
    is_distractor = rows.subject >= 15
    rows[is_distractor].to_csv(tmp_path / "distractors.csv")
    options = {"distractors": "distractors.csv", "unmated": 0.2}
    report = evaluate_scores(scores, rows[~is_distractor], **options)
    assert report.caption == "12 probes and 3 without a mate, gallery of 17"
    other = evaluate_embeddings(dict(zip(rows.path, vectors, strict=True)), rows[~is_distractor], **options)
    np.testing.assert_allclose(report.scores[0].unmated_values, other.scores[0].unmated_values)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("rows.npy", lambda rows, vectors, path: np.save(path, vectors)),
        ("arrays.npz", lambda rows, vectors, path: np.savez(path, paths=list(rows.path), embeddings=vectors)),
        ("unnamed.npz", lambda rows, vectors, path: np.savez(path, vectors)),
        ("other.npz", lambda rows, vectors, path: np.savez(path, path=list(rows.path)[::-1], features=vectors[::-1])),
        ("keyed.npz", lambda rows, vectors, path: np.savez(path, **dict(zip(rows.path, vectors, strict=True)))),
        ("wide.csv", lambda rows, vectors, path: rows.join(pd.DataFrame(vectors)).to_csv(path)),
        (
            "named.parquet",
            lambda rows, vectors, path: rows.join(pd.DataFrame(vectors).add_prefix("e")).to_parquet(path),
        ),
        ("lists.parquet", lambda rows, vectors, path: rows.assign(embedding=list(vectors)).to_parquet(path)),
        ("lists.csv", lambda rows, vectors, path: rows.assign(embedding=vectors.tolist()).to_csv(path)),
    ],
)
def test_embedding_file_variants_equal_cosine_scores(name, save, rows, vectors, scores, tmp_path):
    save(rows, vectors, tmp_path / name)
    actual, expected = evaluate_embeddings(name, rows).scores[0], evaluate_scores(scores, rows).scores[0]
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-9)


@pytest.mark.parametrize("failure_value", [np.nan, 0])
def test_inner_product_keeps_norms_and_empty_row_is_failure(failure_value, rows, vectors):
    is_photo = (rows.modality == "photo").to_numpy()
    expected = (
        pd.DataFrame(vectors[is_photo] @ vectors[~is_photo].T).groupby(rows.subject[is_photo].astype(str).values).max()
    )
    vectors[np.flatnonzero(~is_photo)[0]] = failure_value
    scores = evaluate_embeddings(list(vectors), rows, similarity="inner_product").scores[0]
    assert scores.failed.tolist() == [True] + [False] * 19
    np.testing.assert_allclose(scores.values[1:], expected.values.T[1:])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows, vectors: vectors[1:], "59 embeddings for 60 images"),
        (lambda rows, vectors: vectors[0], "one vector of equal length"),
        (lambda rows, vectors: np.where(vectors > 2, np.nan, vectors), "missing or infinite value"),
        (lambda rows, vectors: rows, "needs a column embedding"),
        (lambda rows, vectors: rows.assign(embedding="[1 2 ... 3]"), "one vector of equal length"),
        (lambda rows, vectors: rows.assign(path=rows.path[0], embedding=list(vectors)), "several embeddings"),
        (lambda rows, vectors: {"filenames": rows.path, "embeddings": vectors}, "Name them path and embedding"),
        (lambda rows, vectors: "absent.npy", "cannot be read"),
    ],
)
def test_invalid_embeddings_raise_error(corrupt, message, rows, vectors):
    with pytest.raises(HfrError, match=message):
        evaluate_embeddings(corrupt(rows, vectors), rows)
