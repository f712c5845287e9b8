"""Learning month by month, the schema, declining, and extracting."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from cre_nb import Example, InputError, RelationExtractor
from cre_nb.documents import NEIGHBOURS
from cre_nb.extractor.calibration import Calibration, Judged, calibration_error
from cre_nb.extractor.evaluation import evaluate
from cre_nb.learning.plugins import methods
from cre_nb.toy import toy_examples


def rows(*relations, each=40, seed=0, label=None):
    found = dict.fromkeys(toy_examples(relations, each, seed))
    return [Example(e.text, e.head, e.tail, label or e.relation) for e in found]


def names(predictions):
    return [prediction.relation for prediction in predictions]


@pytest.fixture
def model(tiny):
    model = RelationExtractor(encoder=tiny, precision="fp32", adapt=False)
    model.learn(rows("founded", "leads", "owns"))
    return model


@pytest.mark.parametrize("method", sorted(methods()))
def test_every_method_learns_from_the_new_rows_alone(method, tiny, tmp_path):
    model = RelationExtractor(method, tiny, epochs=1, precision="fp32")
    months = [["founded", "leads", "owns"], ["visited"], ["founded", "sued"]]
    for month, relations in enumerate(months):
        update = model.learn(rows(*relations, each=6, seed=month))
        before = model.predict(rows("owns", "left", each=3, seed=9))
        model.save(tmp_path / "model")
        model = RelationExtractor.load(tmp_path / "model")
        after = model.predict(rows("owns", "left", each=3, seed=9))
        assert [p.score for p in after] == pytest.approx([p.score for p in before], abs=1e-3)
    assert model.relations == ["founded", "leads", "owns", "visited", "sued"]
    assert (update.relations["leads"].before is not None) == model.method.forgets
    assert update.relations["sued"].before is None
    assert f"holds {model.known.stored_sentences or 'none'} of your" in update.notes[-1]


def test_an_update_shows_what_got_worse_and_why(model):
    update = model.learn(rows("owns", each=200, seed=5, label="holds"))
    owns, holds = update.relations["owns"], update.relations["holds"]
    assert owns.before == 100 and owns.after + holds.after < 170
    assert set(owns.confused_with) | set(holds.confused_with) <= {"owns", "holds"}
    assert update.relations["leads"].after == 100


@pytest.mark.parametrize(
    "method", ["gaussian", "gaussian-axes", "gaussian-drift", "gaussian-names"]
)
def test_small_relations_are_fitted_whole_and_still_calibrated(method, tiny):
    model, data = RelationExtractor(method, tiny), rows("founded", "leads", "owns", each=5)
    model.learn(data)
    assert model.method.discriminant.counts.tolist() == [5, 5, 5]
    assert len({round(p.score, 4) for p in model.predict(rows("owns", "left", seed=1))}) > 10


@pytest.mark.parametrize("each", [5, 100])
def test_the_report_is_not_flattered_by_rows_that_were_fitted(tiny, each):
    """Labels drawn at random can be memorised, but not predicted."""
    data, rng = rows("founded", each=10 * each), np.random.default_rng(0)
    model = RelationExtractor(encoder=tiny, shrink=0.01)
    update = model.learn([row.labelled(f"r{rng.integers(10)}") for row in data])
    assert model.method.discriminant.counts.sum() == len(data)
    assert np.mean([c.after for c in update.relations.values() if c.held_out]) < 25


def test_the_same_rows_count_once_even_under_a_new_name(model):
    counts = model.method.discriminant.counts.clone()
    model.rename("owns", "holds")
    model.merge("leads", into="founded")
    again = rows("owns", label="HOLDS ") + rows("leads", label="founded") + rows("founded")
    update = model.learn(again)
    assert update.new_rows == 0 and f"Skipped {len(again)} rows" in update.notes[0]
    assert model.method.discriminant.counts.equal(counts)


def test_five_rows_beside_many_are_predicted(tiny):
    model = RelationExtractor(encoder=tiny, adapt=False)
    model.learn(rows("founded", each=1500) + rows("leads", each=5))
    assert names(model.predict(rows("leads", seed=1), reject=False)).count("leads") >= 35


def test_a_failed_update_changes_nothing(model, monkeypatch):
    before = model.predict(rows("owns", "sued", seed=1))

    def interrupted(self):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(model.method), "finish", interrupted)
        model.learn(rows("sued"))
    with pytest.raises(InputError, match="row 2"):
        model.learn([rows("sued")[0], {"text": "a b", "head": "a", "tail": "z", "relation": "x"}])
    assert list(model.predict(rows("owns", "sued", seed=1))) == list(before)
    assert model.learn(rows("sued")).new_rows == len(rows("sued"))


def test_a_frame_is_a_list_of_examples(model):
    data = rows("owns", "leads", each=3, seed=1)
    frame = pd.DataFrame([{"Text": e.text, "Head": e.head.text, "Tail": e.tail.text} for e in data])
    assert names(model.predict(frame)) == names(model.predict(data))
    assert list(model.predict([])) == []


@pytest.mark.parametrize("known", [["founded"], ["founded", "leads", "owns", "joined"]])
def test_unseen_relations_are_declined(known, tiny):
    model = RelationExtractor(encoder=tiny, adapt=False)
    model.learn(rows(*known, each=100))
    seen, unseen = model.predict(rows(*known, seed=1)), model.predict(rows("visited", "left"))
    assert np.mean([p.status == "ok" for p in seen]) > 0.85
    assert np.mean([p.status == "unknown" and p.relation is None for p in unseen]) > 0.6
    assert set(names(model.predict(rows("left"), reject=False))) <= set(known)


def test_two_rows_are_enough_to_predict(tiny):
    model = RelationExtractor(encoder=tiny)
    update = model.learn(data := rows("founded", "leads", each=1))
    assert names(model.predict(data)) == ["founded", "leads"]
    assert any("Too few rows" in note for note in update.notes)


@pytest.mark.parametrize("month", [0, 1, 2])
def test_a_negative_label_is_one_wherever_it_appears(month, tiny):
    model = RelationExtractor(encoder=tiny, adapt=False)
    for number, relation in enumerate(["founded", "leads", "owns"]):
        negatives = rows("left", label="NA") + rows("sued", label="no_relation")
        model.learn(rows(relation) + negatives * (number == month))
    assert model.relations == ["founded", "leads", "owns"] and len(model.rows()) == 4
    test = rows("left", each=10, seed=1, label="Other")
    assert {(p.status, p.relation) for p in model.predict(test)} == {("negative", None)}
    assert {p.status for p in model.predict(test, reject=False)} == {"ok"}
    report = model.evaluate(test + rows("owns", each=10, seed=1), threshold=0)
    assert (report.accuracy, report.micro_f1, list(report.relations)) == (100, 100, ["owns"])


def test_f1_agrees_with_scikit_learn():
    from sklearn.metrics import f1_score

    truth, guess = np.random.default_rng(0).choice(["a", "b", "c", "NA"], (2, 200)).tolist()
    report = evaluate(({a} - {"NA"}, {b} - {"NA"}, 1) for a, b in zip(truth, guess, strict=True))
    for ours, average in ((report.micro_f1, "micro"), (report.macro_f1, "macro")):
        assert ours == pytest.approx(
            100 * f1_score(truth, guess, labels=list("abc"), average=average)
        )


def test_top_k_is_ordered_and_sums_to_one_at_most(model):
    for prediction in model.predict(rows("owns", "left", each=5), top_k=9):
        scores = [score for _, score in prediction.top]
        assert len(scores) == 3 and scores == sorted(scores, reverse=True)
        assert scores[0] == prediction.score and sum(scores) <= 1 + 1e-9


def test_calibration_error_by_hand():
    scores, right = np.array([0.95, 0.95, 0.25, 0.25]), np.array([1, 0, 0, 0])
    assert calibration_error(scores, right) == pytest.approx((0.45 + 0.25) / 2)


def test_the_order_of_far_candidates_survives():
    scores = np.array([[0.0, -9000, -5000]])
    found = Calibration().probabilities(Judged(scores, np.zeros((1, 1)), np.zeros(3, bool)))
    assert found[0].argsort().tolist() == [1, 2, 0]


def test_retiring_hides_and_restoring_brings_back(model):
    data = rows("owns", seed=1)
    before = list(model.predict(data))
    model.retire("OWNS")
    assert model.relations == ["founded", "leads"]
    assert {p.status for p in model.predict(data)} == {"unknown"}
    assert "owns" not in names(model.predict(data, reject=False))
    model.restore("owns")
    assert list(model.predict(data)) == before


def test_merged_relations_answer_as_one(model):
    model.merge("leads", into="founded")
    assert set(names(model.predict(rows("leads", "founded", seed=1), reject=False))) == {"founded"}
    assert model.rows()[0]["rows"] == len(rows("leads", "founded"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.rename("owns", "Leads"), "already names"),
        (lambda m: m.rename("owns", "NA"), "cannot be called"),
        (lambda m: m.merge("owns", "owns"), "cannot be merged"),
        (lambda m: m.retire("own"), "Did you mean 'owns'"),
        (lambda m: m.learn([]), "no rows"),
        (lambda m: m.learn([Example("a b", "a", "b")]), "relation is missing"),
        (lambda m: m.predict([], threshold=50), "probability"),
        (lambda m: m.extract("Ada left.", "Ada"), "in a list"),
        (lambda m: m.extract("Ada left.", [(0, 3), (5, 99)]), "does not lie"),
    ],
)
def test_misuse_is_named(model, call, message):
    with pytest.raises(InputError, match=message):
        call(model)


def test_an_untaught_model_says_so(tiny, tmp_path):
    model = RelationExtractor(encoder=tiny)
    for call in (lambda: model.predict(rows("owns")), lambda: model.save(tmp_path / "m")):
        with pytest.raises(InputError, match="Nothing has been learned"):
            call()


def test_extract_gives_offsets_in_the_whole_text_and_no_mirror(model):
    text = "\U0001f600 It rained.\r\n\r\nAda owns Ember . Bo leads Delta ."
    triples = model.extract(text, ["Ada", "Ember", "Bo", "Delta", "Nobody"], threshold=0)
    assert [(t.head.text, t.relation, t.tail.text) for t in triples] == [
        ("Ada", "owns", "Ember"),
        ("Bo", "leads", "Delta"),
    ]
    assert all(
        text[s.start : s.end] == s.text for t in triples for s in (t.head, t.tail, t.sentence)
    )
    assert [t.document for t in model.extract(["", text], ["Bo", "Delta"], threshold=0)] == [1]


def test_a_list_of_names_costs_linear_time(model):
    people = [f"n{number}" for number in range(60)]
    assert len(model.extract(" ".join(people), people, threshold=0)) <= 60 * NEIGHBOURS


def test_the_default_recogniser_finds_entities(model, downloaded):
    downloaded("dslim/bert-base-NER")
    triples = model.extract("It rained. Angela Merkel visited New York.", threshold=0)
    assert [{t.head.text, t.tail.text} for t in triples] == [{"Angela Merkel", "New York"}]


def test_users_text_stays_text_in_jupyter(tiny):
    model, attack = RelationExtractor(encoder=tiny), "<img src=x onerror=1>"
    update = model.learn(rows("owns", label=attack) + rows("leads", label=attack + "!"))
    text = f"Ada {attack} owns Ember"
    shown = [update, model, model.predict([Example(text, "Ada", "Ember")], reject=False)]
    shown += [
        model.extract(text, [attack, "Ember"], threshold=0),
        model.evaluate(rows("owns", label=attack)),
    ]
    for report in shown:
        assert "<img" not in report._repr_html_() and "&lt;img" in report._repr_html_()


def test_rows_that_are_all_bad_each_get_an_error(model):
    found = model.predict([{"text": "Ada left.", "head": "Ada", "tail": "Acme"}] * 2)
    assert [prediction.status for prediction in found] == ["error", "error"]


def test_threads_that_learn_at_once_all_count(model):
    months = [rows(name) for name in ("visited", "sued", "praised", "joined")]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.learn, months))
    assert len(model.relations) == 7
    assert model.evaluate([row for month in months for row in month], reject=False).accuracy > 95


def test_a_used_model_can_be_pickled(model):
    before = list(model.predict(data := rows("owns", "left", seed=1)))
    model.extract("Ada owns Ember .", ["Ada", "Ember"])
    copy = pickle.loads(pickle.dumps(model))
    assert list(copy.predict(data)) == before and copy.learn(rows("sued")).new_rows


def test_saving_over_another_model_is_refused(model, tiny, tmp_path):
    model.save(tmp_path)
    (other := RelationExtractor(encoder=tiny)).learn(rows("sued", "left", each=5))
    with pytest.raises(InputError, match="holds another model"):
        other.save(tmp_path)
    assert RelationExtractor.load(tmp_path).relations == model.relations
    other.save(tmp_path, replace=True)
    assert RelationExtractor.load(tmp_path).relations == ["sued", "left"]


def test_predictions_keep_ids_and_columns(model):
    row = {
        "id": 7,
        "text": "Ada owns Ember .",
        "head": "Ada",
        "tail": "Ember",
        "score": "A",
        "n": 2,
    }
    found = model.predict([row, row | {"tail": "Nobody"}])
    assert found[0].to_dict()["id"] == 7 and found[0].to_dict()["extra"] == {"score": "A", "n": 2}
    frame = found.to_frame()
    assert frame.loc[0, ["id", "extra_score", "n", "tail_start"]].tolist() == [7, "A", 2, 9]
    assert frame["score"].dtype == float and frame["status"].tolist() == ["ok", "error"]
