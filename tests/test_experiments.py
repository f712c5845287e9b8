"""The plan of the full experiments can run, and resumes."""

from dataclasses import replace

from cre_nb import experiments
from cre_nb.method import find_method, methods
from cre_nb.protocol import SEEDS
from cre_nb.results import load_results
from cre_nb.toy import toy_dataset


def test_the_plan_has_every_method_on_five_orders_with_valid_settings():
    seeds = {}
    for experiment in experiments.plan():
        find_method(experiment.method).Settings.parse(experiment.settings)
        if experiment.part == "fewrel":
            seeds.setdefault(experiment.method, []).extend(experiment.seeds)
    built_in = [name for name, kind in methods().items() if kind.__module__.startswith("cre_nb.")]
    assert seeds == {name: list(SEEDS) for name in built_in}


def test_reproduce_makes_only_what_is_missing(tiny, tmp_path, monkeypatch):
    short = [
        replace(e, seeds=[1])
        for e in experiments.plan()
        if (e.method, e.dataset) == ("gaussian", "fewrel")
    ]
    monkeypatch.setattr(experiments, "plan", lambda: short)
    monkeypatch.setattr(
        experiments, "load_dataset", lambda name: replace(toy_dataset(5), name=name)
    )
    experiments.reproduce(tmp_path, ["fewrel"], encoder=tiny)
    [first] = load_results(tmp_path)
    assert experiments.missing(tmp_path).frame["to make"].tolist() == ["0", "3"]
    experiments.reproduce(tmp_path, encoder=tiny)
    assert len(load_results(tmp_path)) == 4 and first in load_results(tmp_path)
