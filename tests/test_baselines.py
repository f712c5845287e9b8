"""The seven systems that the papers compare with: each one's own ingredient does something."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from cre_nb.benchmark.run import run
from cre_nb.contrastive import Bank
from cre_nb.errors import InputError
from cre_nb.example import Example
from cre_nb.learning.loop import snapshot
from cre_nb.learning.plugins import find_method
from cre_nb.learning.state import load_method, save_method
from cre_nb.methods.baselines.crl import distillation_loss
from cre_nb.methods.baselines.emar import hybrid_rows, splice
from cre_nb.methods.baselines.rp_cre import PrototypeAttention
from cre_nb.toy import tiny_encoder, toy_dataset, toy_examples, toy_tasks

BERT = ["crl", "rp-cre", "emar-bert", "emar-aca"]


def make(name, **settings):
    return find_method(name)(tiny_encoder(), device="cpu", **{"precision": "fp32"} | settings)


def reloaded(method, folder):
    method.encoder.save(folder / "encoder")
    save_method(method, folder)
    return load_method(folder, folder / "encoder", "cpu")


def watch(method):
    """The (rows, options) of each later call of `train_on`."""
    calls, train_on = [], method.train_on

    def spy(rows, loss, **options):
        calls.append((rows, options))
        return train_on(rows, loss, **options)

    method.train_on = spy
    return calls


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", [*BERT, "emar", "ea-emr", "cml"])
def test_learns_a_lone_first_relation_in_16_bits_and_keeps_within_its_memory(name, precision):
    method = make(name, precision=precision, epochs=1, memory=2)
    for task in (["founded"], ["leads", "founded"]):
        method.learn(toy_examples(task, 5))
    scores = method.scores(toy_examples(["leads"], 3, seed=1))
    assert scores.shape == (3, 2) and scores.isfinite().all()
    assert method.memory.labels.bincount().tolist() == [2, 2]


@pytest.mark.parametrize("name", BERT)
def test_prototypes_need_a_memory(name):
    with pytest.raises(InputError, match="set memory to 1 or more"):
        make(name, memory=0)


def test_distillation_is_the_divergence_of_old_rows_alone():
    prototypes = torch.tensor([[2.0, 0], [4, 3]])  # cosine 0.8, so the teacher's logits are 10, 8
    z, labels = torch.tensor([[1.0, 0], [0.6, 0.8], [0, 1]]), torch.tensor([0, 1, 2])
    teacher, student = 1 / (1 + math.exp(-2)), 1 / (1 + math.exp(-4))
    expected = sum(t * math.log(t / s) for t, s in [(teacher, student), (1 - teacher, 1 - student)])
    bank = Bank(z, labels)
    loss = distillation_loss(z[[0, 2]], labels[[0, 2]], bank, prototypes)
    assert float(loss) == pytest.approx(expected, rel=1e-4)
    assert distillation_loss(z[2:], labels[2:], bank, prototypes) == 0


def test_distillation_keeps_the_old_relations_as_far_apart_as_they_were():
    def divergence(weight):
        method = make("crl", lr=2e-3, epochs=10, batch_size=32, distillation=weight)
        method.learn(toy_examples(["founded", "leads", "owns", "visited"], 10))
        teacher = method.prototypes
        method.learn(toy_examples(["sued", "left"], 10))
        z, labels = method.projector(method.embed(method.memory)), method.memory.labels
        return distillation_loss(z, labels, Bank(z, labels), teacher).item()

    assert divergence(1) < divergence(0) / 2


def test_attention_matches_pytorch_with_each_row_among_the_prototypes():
    torch.manual_seed(0)
    block, features, prototypes = PrototypeAttention(12), torch.randn(3, 12), torch.randn(5, 12)
    for row, refined in zip(features.split(1), block(features, prototypes), strict=True):
        seen = torch.cat([prototypes, row])
        parts = (block.query(row), block.key(seen), block.value(seen))
        read = functional.scaled_dot_product_attention(*(part.transpose(0, 1) for part in parts))
        mixed = block.first_norm(row + block.join(read.transpose(0, 1)))
        assert torch.allclose(refined, block.last_norm(mixed + block.feed(mixed))[0], atol=1e-5)


def test_rp_cre_trains_its_attention_and_predicts_through_it():
    trained, fixed = (make("rp-cre", epochs=2, attention_lr=rate) for rate in (1e-3, 0))
    for method in (trained, fixed):
        method.learn(toy_tasks(each=8)[0])
    for name, weight in trained.attention.named_parameters():
        assert "bias" in name or not torch.equal(weight, fixed.attention.get_parameter(name))
    probe = toy_tasks(each=3, seed=1)[0]
    before = trained.scores(probe)
    trained.prototypes = -trained.prototypes
    assert (trained.scores(probe) - before).abs().max() > 0.05


@pytest.mark.parametrize(("name", "lr"), [("emar-bert", 2e-3), ("emar", 1e-3)])
def test_reconsolidation_draws_the_memory_to_its_prototypes(name, lr):
    method, changes = make(name, lr=lr, batch_size=8, rounds=1), []
    train_on = method.train_on

    def measured(rows, loss, **options):
        if rows is not method.memory:
            return train_on(rows, loss, **options)
        prototypes = loss.keywords["prototypes"]
        before = functional.cross_entropy(method.embed(rows) @ prototypes.T, rows.labels)
        train_on(rows, loss, **options)
        after = functional.cross_entropy(method.embed(rows) @ prototypes.T, rows.labels)
        changes.append(float(after / before))

    method.train_on = measured
    for task in toy_tasks(2, each=12):
        method.learn(task)
    assert len(changes) == 2 and changes[-1] < 0.9


def test_aca_adds_classes_to_the_warm_up_alone():
    method = make("emar-aca", epochs=1, symmetric="Owns")
    method.learn(toy_examples(["sued"], 3))
    calls, task = watch(method), toy_examples(["founded", "leads", "owns", "left"], 3)
    method.learn(task)
    (warm_up, _), *later = calls
    # Four real classes, then two hybrid ones and three reversed ones.
    assert warm_up.labels.bincount().tolist() == [0] + [3] * (4 + 2 + 3)
    reversed_examples = warm_up[warm_up.labels >= 7].examples
    assert reversed_examples == [row.exchanged() for row in task if row.relation != "owns"]
    assert all(rows.labels.max() == 4 for rows, _ in later)
    assert len(method.head.weight) == 5
    assert set(method.memory.examples) <= {*task, *toy_examples(["sued"], 3)}


def test_aca_teaches_the_encoder_which_entity_is_the_head():
    def gap(name):
        method = make(name, lr=3e-3, head_lr=1e-2, batch_size=16, epochs=8, rounds=0)
        method.learn(toy_examples(["founded", "leads"], 30))
        rows = toy_examples(["founded", "leads"], 10, seed=1)
        exchanged = method.features([row.exchanged() for row in rows])
        return 1 - functional.cosine_similarity(method.features(rows), exchanged).mean()

    assert gap("emar-aca") > 2 * gap("emar-bert")


def test_a_splice_keeps_five_pieces_on_each_side_of_each_entity():
    marker = make("emar-aca").encoder.marker
    first = Example("a b c d e f Ada g h i j k l Acme m", "Ada", "Acme")
    second = Example("n Bo o p q r s t Riga u v w x y z", "Bo", "Riga")
    [expected] = marker(
        [Example("b c d e f Ada g h i j k p q r s t Riga u v w x y", "Ada", "Riga")]
    )
    spliced = splice(*marker([first, second]), marker)
    assert spliced.ids.tolist() == expected.ids.tolist() and spliced[1:] == expected[1:]


def test_no_hybrid_is_made_of_a_sentence_whose_tail_comes_first():
    encoder, rows = make("emar-aca").encoder, toy_examples(["founded", "leads"], 3)
    rows[0], rows[4] = rows[0].exchanged(), rows[4].exchanged()
    task = encoder.tokenize(rows, torch.tensor([0, 0, 0, 1, 1, 1]))
    assert hybrid_rows(task, encoder.marker).examples == [rows[2]]


def test_ea_emr_replays_one_earlier_task_before_each_new_step():
    method, tasks = make("ea-emr", epochs=1, memory=2, batch_size=4), toy_tasks(3, each=6)
    method.learn(tasks[0])
    method.learn(tasks[1])
    calls = watch(method)
    method.learn(tasks[2])
    [(rows, options)] = calls
    steps = [rows.labels[step].tolist() for step in options["plan"]]
    assert steps[::2] == [[0, 0, 1, 1], [2, 2, 3, 3], [0, 0, 1, 1]]
    assert sorted(label for step in steps[1::2] for label in step) == [4] * 6 + [5] * 6


def test_the_aligner_brings_stored_sentences_and_names_back_to_their_anchors():
    def drift(align_epochs):
        method, tasks = make("ea-emr", align_epochs=align_epochs, batch_size=10), toy_tasks(2)
        method.learn(tasks[0])
        old, anchors = method.memory, method.vectors(method.memory)
        method.learn(tasks[1])
        return (method.aligner(method.vectors(old)) - anchors).square().mean()

    assert drift(20) < 0.5 * drift(0)


def test_the_curriculum_replays_the_relation_with_the_closest_name_first():
    def named(relation, name):
        return [Example(r.text, r.head, r.tail, name) for r in toy_examples([relation], 6)]

    method = make("cml", epochs=1, memory=2, batch_size=2)
    method.learn(named("owns", "owns") + named("left", "left today") + named("sued", "sued"))
    calls = watch(method)
    method.learn(named("joined", "left again today"))
    [(rows, options)] = calls
    steps = [rows.labels[step].tolist() for step in options["plan"]]
    assert steps[0] == [3, 3, 1, 1]
    assert sorted(steps[1:]) == [[3, 3, 0, 0], [3, 3, 2, 2]]


def test_the_meta_step_keeps_half_of_a_task_s_change():
    start, whole, half = make("cml"), make("cml", epochs=2, meta_step=1), make("cml", epochs=2)
    for method in (whole, half):
        method.learn(toy_tasks()[0])
    assert not torch.allclose(snapshot(whole), snapshot(start), atol=1e-5)
    assert torch.allclose(snapshot(half), (snapshot(start) + snapshot(whole)) / 2, atol=1e-7)


def test_cml_stops_on_rows_that_it_does_not_train_on_and_keeps_its_best_epoch():
    method, task = make("cml", patience=1, meta_step=1), toy_tasks()[0]
    calls, ratings, judged = watch(method), iter([0.2, 0.9, 0.5, 0.9, 0.9]), []

    def rate(rows):
        judged.append((rows, snapshot(method)))
        return next(ratings)

    method.rate = rate
    method.learn(task)
    held = [task[row] for row in (9, 19, 29, 39)]
    assert judged[0][0].examples == held
    assert calls[0][0].examples == [example for row, example in enumerate(task) if row % 10 < 9]
    assert torch.equal(snapshot(method), judged[1][1])
    assert not torch.equal(judged[1][1], judged[3][1])


@pytest.mark.parametrize("markers", [True, False])
def test_markers_tell_two_pairs_of_one_sentence_apart(markers):
    method, row = make("emar", markers=markers), toy_examples(["founded"], 1)[0]
    method.learn(toy_tasks(each=3)[0])
    one, other = method.features([row, row.exchanged()])
    assert torch.allclose(one, other, atol=1e-4) != markers


@pytest.mark.parametrize("redraw", [True, False])
def test_a_row_keeps_its_negatives_unless_they_are_redrawn(redraw):
    method = make("ea-emr", epochs=0, negatives=1, redraw=redraw)
    method.learn([row for task in toy_tasks(each=2) for row in task])
    rows = method.memory
    batch = SimpleNamespace(labels=rows.labels, row=torch.arange(len(rows)))
    loss, features = method.loss_on(rows), method.embed(rows)
    assert torch.equal(loss(features, batch), loss(features, batch)) != redraw


def test_emar_can_score_by_cosine():
    method, rows = make("emar", cosine=True), toy_tasks(each=3)[0]
    method.learn(rows)
    wanted = functional.cosine_similarity(method.features(rows)[:, None], method.prototypes, dim=2)
    torch.testing.assert_close(method.scores(rows), wanted)


def test_a_model_on_glove_vectors_loads_and_learns_without_the_file(tmp_path):
    glove, (first, second) = tmp_path / "glove.txt", toy_tasks(2, each=5)
    glove.write_text("founded 1 0 0\nleads 0 1 0\nowns 0 0 1\nvisited -1 0 0\n")
    method = find_method("ea-emr")("no encoder is read", device="cpu", vectors=glove, epochs=1)
    method.learn(first)
    glove.unlink()
    loaded = reloaded(method, tmp_path)
    for model in (method, loaded):
        model.learn(second)
    assert torch.allclose(loaded.scores(first), method.scores(first), atol=1e-4)
    table = loaded.encoder.model.get_input_embeddings()
    assert table(loaded.names[:, 0]).tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, 0, 0]]


def test_a_result_says_which_vectors_were_used(tmp_path):
    (glove := tmp_path / "glove.txt").write_text("founded 1 0\n")
    for settings, said in [({}, "encoder"), ({"vectors": glove}, str(glove))]:
        options = {"encoder": tiny_encoder(), "settings": settings, "stop_after": 1}
        assert run("emar", toy_dataset(3), **options).settings["vectors"] == said


@pytest.mark.parametrize(
    "content",
    [
        None,
        b"",
        b"word\n",
        b"a 1 2\nb 1\n",
        b"a 1\nb 1 2\n",
        b"a 1 x\n",
        b"a inf\n",
        b"\xff\xfe 1\n",
    ],
)
def test_a_bad_glove_file_is_refused_in_one_line(tmp_path, content):
    if content is not None:
        (tmp_path / "glove.txt").write_bytes(content)
    with pytest.raises(InputError, match=r"^Cannot read the word vectors [^\n]*$"):
        make("emar", vectors=tmp_path / "glove.txt")


def test_wikidata_names_are_looked_up_once_and_saved(tmp_path, monkeypatch, caplog):
    def offline():
        raise InputError("Could not download the list.")

    monkeypatch.setattr("cre_nb.datasets.relation_names", lambda: {"P112": "founded"})
    method = make("ea-emr", epochs=1)
    method.learn([Example("Ada founded Acme", "Ada", "Acme", "P112")])
    monkeypatch.setattr("cre_nb.datasets.relation_names", offline)
    loaded = reloaded(method, tmp_path)
    loaded.learn([Example("Bo left Riga", "Bo", "Riga", "LeftToday")])
    assert not caplog.records
    loaded.learn([Example("Bo sued Helix", "Bo", "Helix", "P1")])
    assert "Using the labels as their own names" in caplog.text
    names = [loaded.encoder.marker.tokenizer.decode(row[row >= 0]) for row in loaded.names]
    assert names == ["founded", "left today", "p1"]


def test_a_sentence_with_no_words_still_gets_scores():
    method = make("emar")
    method.learn(toy_tasks(each=3)[0])
    assert method.scores([Example("\x01 \x02", (0, 1), (2, 3))]).isfinite().all()
