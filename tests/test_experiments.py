"""The plan of the full experiments can run, and resumes."""

from dataclasses import asdict, fields
from pathlib import Path

import pytest

from cre_nb import experiments
from cre_nb.errors import InputError
from cre_nb.learning.plugins import find_method, methods
from cre_nb.protocol import SEEDS, load_dataset
from cre_nb.results import load_results, read_result

RESULTS = Path(__file__).parents[1] / "results"


def test_the_queue_has_every_method_on_five_orders_with_valid_settings(tmp_path):
    seeds = {}
    for experiment, seed in experiments.queue(tmp_path, experiments.PARTS):
        find_method(experiment.method).Settings.parse(experiment.settings)
        if experiment.part == "fewrel":
            seeds.setdefault(experiment.method, []).append(seed)
    built_in = [name for name, kind in methods().items() if kind.__module__.startswith("cre_nb.")]
    elsewhere = ("one-pass", "gaussian-names")  # for open text, and for five rows a relation
    assert seeds == {name: list(SEEDS) for name in built_in if name not in elsewhere}


def test_the_papers_come_first(tmp_path):
    runs = [(e.method, *e.settings) for e, _ in experiments.queue(tmp_path)]
    papers = [("decorrelation",), ("proto-eli",), ("decorrelation", "mu"), ("proto-eli", "augment")]
    assert runs[3:28] == [run for run in [*papers, ("rp-cre",)] for _ in SEEDS]


def planned(monkeypatch, *settings, seeds=(1,)):
    short = [experiments.Experiment("fewrel", "sample", "finetune", s, seeds) for s in settings]
    monkeypatch.setattr(experiments, "plan", lambda: short)


def test_runs_share_the_device_and_one_that_fails_costs_no_other(
    tiny, tmp_path, monkeypatch, capfd
):
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    planned(monkeypatch, {"epochs": "many"}, {"epochs": 0})
    with pytest.raises(InputError, match="1 of 2 runs failed"):
        experiments.reproduce(tmp_path, encoder=tiny, device="cpu", jobs=2)
    assert "The setting epochs must be" in capfd.readouterr().err
    [made] = load_results(tmp_path)
    assert (made.overrides, made.sharing) == ({"epochs": 0}, 2)
    assert [e.settings for e, _ in experiments.queue(tmp_path)] == [{"epochs": "many"}]
    assert experiments.missing(tmp_path).frame.values.tolist() == [["fewrel", "1", "1"]]


def test_the_time_limit_drops_what_is_unfinished(tiny, tmp_path, monkeypatch):
    planned(monkeypatch, {"epochs": 10_000}, seeds=range(50))
    experiments.reproduce(tmp_path, encoder=tiny, minutes=0.02)
    assert len(experiments.queue(tmp_path)) == 50


def test_a_run_on_one_copy_of_fewrel_does_not_count_for_the_other(tmp_path, monkeypatch):
    short = experiments.Experiment("fewrel", "fewrel", "crl", seeds=[1, 2])
    monkeypatch.setattr(experiments, "plan", lambda: [short])
    monkeypatch.setattr(experiments, "load_dataset", lambda _: load_dataset("sample"))
    monkeypatch.setattr(experiments, "REBUILT", load_dataset("sample").digest)
    for name in ("bert-rebuilt/fewrel-crl-1.json", "bert/fewrel-crl-2.json", "train_wiki.json"):
        (path := tmp_path / "fewrel" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.delenv("CRE_DATA", raising=False)
    assert experiments.queue(tmp_path) == [(short, 1)]
    monkeypatch.setenv("CRE_DATA", str(tmp_path))
    assert experiments.queue(tmp_path) == [(short, 2)]


def test_the_shipped_runs_are_ones_that_reproduce_accepts():
    for experiment in experiments.plan():
        folder = experiment.folder(RESULTS, rebuilt=experiment.dataset == "fewrel")
        settings = find_method(experiment.method).Settings.parse(experiment.settings)
        absent = {f.name: f.metadata.get("absent", f.default) for f in fields(settings)}
        for seed in experiment.made(folder):
            run = read_result(folder / f"{experiment.dataset}-{experiment.method}-{seed}.json")
            assert absent | run.settings == asdict(settings)
            if run.split == "test":
                assert (run.data_hash == experiments.REBUILT) == (run.dataset == "fewrel")
            assert {probe.name for probe in experiment.probes} <= run.analysis.keys()
    assert experiments.missing(RESULTS).frame["made"].astype(int).any()
