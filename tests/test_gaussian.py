"""The default method, and the statistics under it."""

import hashlib
import random

import numpy as np
import pytest
import torch
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from cre_nb import Example
from cre_nb.extractor.adjustment import fit_guards
from cre_nb.learning.loop import snapshot
from cre_nb.methods.gaussian.axes import Quadratic
from cre_nb.methods.gaussian.expansion import random_signs
from cre_nb.methods.gaussian.frozen import Gaussian
from cre_nb.methods.gaussian.names import GaussianNames
from cre_nb.methods.gaussian.sketch import Sketch
from cre_nb.methods.gaussian.statistics import Discriminant, Scatter
from cre_nb.toy import TAILS, toy_examples, toy_tasks

PROBE = [row for task in toy_tasks(each=3, seed=1) for row in task]


def learned(tiny, tasks, **settings):
    method = Gaussian(tiny, device="cpu", precision="fp32", **settings)
    for task in tasks:
        method.learn(task)
    return method


def scores_by_name(method):
    return method.scores(PROBE)[:, np.argsort(method.relations)]


def sklearn_scores(features, labels, probe, shrink):
    """Log-posteriors with equal priors, from scikit-learn's pooled covariance and class means."""
    fitted = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrink / (1 + shrink))
    fitted.fit(np.float64(features), labels)
    # It shrinks to (S + shrink * mean variance * I) / (1 + shrink), and adds the log prior.
    scores = (fitted.decision_function(np.float64(probe)) - np.log(fitted.priors_)) / (1 + shrink)
    return scores - scores.mean(1, keepdims=True)


# With 30 features the scatter is held whole; with 200, as a factor.
@pytest.mark.parametrize("width", [30, 200])
def test_the_discriminant_agrees_with_scikit_learn(width):
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat([0, 1, 2], [30, 12, 5]))
    features = np.float32(rng.normal(size=(47, width)) + rng.normal(size=(3, width))[labels] + 5)
    probe, model = np.float32(rng.normal(size=(20, width)) + 5), Discriminant()
    for part in np.split(np.arange(47), [1, 20, 21]):
        model.add(torch.from_numpy(features[part]), torch.from_numpy(labels[part]))
    model.solve(0.3, correction=0)
    ours = model(torch.from_numpy(probe)).numpy()
    theirs = sklearn_scores(features, labels, probe, 0.3)
    np.testing.assert_allclose(ours - ours.mean(1, keepdims=True), theirs, atol=5e-3)
    model.solve(0.3)  # the correction adds to each class a constant, in proportion to 1 / its rows
    added = (model(torch.from_numpy(probe)).numpy() - ours) * [30, 12, 5]
    assert added.min() > 0
    np.testing.assert_allclose(added, added.mean(), rtol=0.01)


def test_the_method_agrees_with_scikit_learn_on_its_own_features(tiny):
    tasks = toy_tasks(each=10)
    method, rows = learned(tiny, tasks, shrink=0.5), [row for task in tasks for row in task]
    features, probe = (method.expansion(method.features(part)).numpy() for part in (rows, PROBE))
    theirs = sklearn_scores(features, [row.relation for row in rows], probe, 0.5)
    ours = scores_by_name(method).numpy()
    np.testing.assert_allclose(ours - ours.mean(1, keepdims=True), theirs, atol=0.02)


def test_a_scatter_of_several_bands_is_the_sum_of_outer_products():
    rows, scatter = torch.randn(700, 1100, generator=torch.Generator().manual_seed(0)), Scatter()
    for part in rows.split(300):
        scatter.add(part.clone())
    torch.testing.assert_close(scatter.matrix(), rows.T @ rows, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("each", [6, 60])
def test_after_the_first_task_order_and_grouping_change_nothing(tiny, each):
    first, *later = toy_tasks(each=each)
    later.append(toy_examples(["founded"], 5, seed=3))
    mixed = [row for task in later for row in task]
    random.Random(0).shuffle(mixed)
    streams = [later, later[::-1], [mixed], [mixed[:1], mixed[1:8], mixed[8:]]]
    expected, *others = (
        scores_by_name(learned(tiny, [first, *stream], adapt=True, epochs=1)) for stream in streams
    )
    for scores in others:
        assert scores.argmax(1).equal(expected.argmax(1))
        torch.testing.assert_close(scores, expected, rtol=0, atol=1e-4 * expected.abs().max())


def test_a_row_is_scored_the_same_in_any_batch(tiny):
    method = learned(tiny, toy_tasks(each=5))
    alone = torch.cat([method.features([row]) for row in PROBE])
    torch.testing.assert_close(method.features(PROBE), alone, atol=1e-5, rtol=1e-5)
    assert method.predict(PROBE[::-1])[::-1] == [method.predict([row])[0] for row in PROBE]


def test_only_the_first_task_trains_the_encoder_and_no_sentence_is_kept(tiny):
    def weights():
        return snapshot(method.encoder.requires_grad_())

    method = learned(tiny, [], adapt=True, epochs=1, train_embeddings=True)
    seen = [weights()]
    for task in toy_tasks(2):
        method.learn(task)
        seen.append(weights())
    assert not seen[0].equal(seen[1]) and seen[1].equal(seen[2])
    assert not len(method.memory)


def test_one_row_a_relation_and_identical_rows_are_enough(tiny):
    ada, bo = toy_examples(["founded", "left"], 1)
    assert learned(tiny, [[ada], [bo]]).predict([ada, bo]) == ["founded", "left"]
    assert learned(tiny, [[ada] * 3 + [bo] * 3]).predict([ada, bo]) == ["founded", "left"]


def test_random_signs_are_the_bits_of_a_fixed_hash():
    # Saved models do not hold this matrix, so any change to it would spoil them.
    stream = hashlib.shake_128(b"cre_nb expansion").digest(5)
    bits = "".join(f"{byte:08b}" for byte in stream)
    assert stream.hex() == "6276dca3ad"
    expected = [[1 if bit == "1" else -1 for bit in bits[i : i + 7]] for i in range(0, 35, 7)]
    assert random_signs(5, 7).tolist() == expected


def test_own_axes_give_the_densities_of_gaussians_written_out():
    rng = np.random.default_rng(0)
    labels = rng.permutation(np.repeat([0, 1, 2], [60, 40, 4]))
    features = np.float32(rng.normal(size=(104, 12)) * rng.uniform(0.2, 3, size=(3, 12))[labels])
    probe, model = np.float32(rng.normal(size=(20, 12))), Quadratic(rank=2)
    model.add(torch.from_numpy(features), torch.from_numpy(labels))
    model.solve(0.5, correction=0)
    groups = [np.float64(features[labels == label]) for label in range(3)]
    scatters = [np.cov(group.T, ddof=0) * len(group) for group in groups]
    shared = sum(scatters) / 104
    shared += 0.5 * shared.diagonal().mean() * np.eye(12)
    theirs = []
    for group, scatter in zip(groups, scatters, strict=True):
        values, vectors = (part[..., -2:] for part in np.linalg.eigh(scatter))
        own = 0.1 * 0.5**0.3 / max(len(group), 30) * (vectors * values) @ vectors.T
        theirs.append(multivariate_normal(group.mean(0), shared + own).logpdf(probe))
    ours = model(torch.from_numpy(probe)).numpy()
    np.testing.assert_allclose(ours - ours[:, :1], np.transpose(theirs - theirs[0]), atol=1e-3)


def test_enough_axes_hold_a_class_s_whole_scatter_however_its_rows_arrive():
    rows = torch.randn(1200, 5, generator=torch.Generator().manual_seed(0)).cumsum(0) / 20
    model = Quadratic(rank=5)
    for part in rows.tensor_split([1, 30]):
        model.add(part, torch.zeros(len(part), dtype=torch.long))
    expected = np.cov(rows.numpy().T, ddof=0) * 1200
    np.testing.assert_allclose(model.axes[0].T @ model.axes[0], expected, rtol=1e-3, atol=0.05)


@pytest.mark.parametrize(
    ("relations", "each", "trains"),
    [(1, 200, False), (2, 49, False), (2, 50, True), (7, 5, False), (8, 4, False), (8, 5, True)],
)
def test_the_encoder_is_trained_only_on_a_task_that_can_teach_it(tiny, relations, each, trains):
    tasks = [toy_examples(list(TAILS)[:relations], each)]
    default, untouched = learned(tiny, tasks), learned(tiny, tasks, adapt=False)
    assert default.features(PROBE).equal(untouched.features(PROBE)) != trains


def test_a_sketch_keeps_the_longest_axes_and_counts_the_variance_of_the_rest():
    sketch, rows = Sketch(2), torch.diag(torch.tensor([1.0, 5.0, 2.0, 4.0]))
    for part in rows.split(3):
        sketch.add(part)
    kept = sketch.factor * sketch.scales
    torch.testing.assert_close(kept.T @ kept, torch.diag(torch.tensor([0.0, 25.0, 0.0, 16.0])))
    assert sketch.factor.dtype == torch.int8 and float(sketch.lost) == pytest.approx(1 + 4)
    # The ridge is the mean variance, 46 / 4, plus the lost 5 shared between two directions.
    solved = sketch.inverse(1.0).solve(torch.eye(4)).diag()
    torch.testing.assert_close(solved, 1 / (14 + torch.tensor([0.0, 25.0, 0.0, 16.0])))


@pytest.mark.parametrize(("rows", "reach"), [(1, 4.3589), (2, 4.3589), (3, 2.947)])
def test_one_or_two_rows_must_win_by_cantellis_bound_and_more_by_students(rows, reach):
    gaps = np.tile([-1.0, 1.0], 50)  # mean 0, variance 100 / 99
    scores = np.stack([np.zeros(100), gaps], axis=1)
    found = fit_guards(scores, np.zeros(100, dtype=int), np.array([100, rows]))
    assert found == [(1, 0, pytest.approx(reach * (101 / 99) ** 0.5, abs=0.005))]


def test_a_name_counts_as_two_rows_and_a_negative_label_as_none(tiny):
    method = GaussianNames(tiny, device="cpu", precision="fp32", correction=0)
    texts = {"worksFor": "Ada joined Acme today", "no_relation": "Ada never saw Acme"}
    rows = [Example(text, "Ada", "Acme", label) for label, text in texts.items()]
    method.learn(rows)
    stated = Example("Ada works for Acme", "Ada", "Acme")
    works, nothing, name = method.expansion(method.features([*rows, stated]))
    method.ready()
    # One row each leaves no scatter, so the variance is the ridge of 1 over two rows.
    means = torch.stack([(works + 2 * name) / 3, nothing])
    scores, squared = method.discriminant(means), float((means[0] - means[1]).square().sum())
    assert (scores[:, 0] - scores[:, 1]).tolist() == pytest.approx([squared, -squared], rel=0.01)
