"""Check that adapting on an awkward first task costs no accuracy, on FewRel validation rows.

After the first task, `gaussian` learns 24 FewRel relations of 20 rows each, and is scored on 30
rows of each. Writes results/measurements/adaptation.json.
"""

from statistics import mean

from measuring import parse, record

from cre_nb.methods.gaussian import Gaussian
from cre_nb.protocol import SEEDS, load_dataset

FIRST_TASKS = {  # name: (data set, relations, rows a relation)
    "8 relations, 5 rows each": ("fewrel", 8, 5),
    "8 relations, 20 rows each": ("fewrel", 8, 20),
    "1 relation, 100 rows": ("fewrel", 1, 100),
    "2 relations, 100 rows each": ("fewrel", 2, 100),
    "SemEval, 2 relations, 100 rows each": ("semeval", 2, 100),
    "4 relations, 100 rows each": ("fewrel", 4, 100),
}

options = parse(__doc__, encoder="sentence-transformers/all-MiniLM-L6-v2")
data = {name: load_dataset(name, "val") for name in ("fewrel", "semeval")}
table: dict[str, dict] = {}
for name, (source, count, each) in FIRST_TASKS.items():
    runs: dict[str, list[float]] = {"default": [], "not adapted": []}
    for seed in SEEDS:
        [order], [scored] = data[source].tasks(seed, 1), data["fewrel"].tasks(seed, 1)
        first = [row for r in order[:count] for row in data[source].train[r][:each]]
        later = [row for r in scored[-24:] for row in data["fewrel"].train[r][:20]]
        exam = [row for r in scored[-24:] for row in data["fewrel"].test[r][:30]]
        for variant, settings in (("default", {}), ("not adapted", {"adapt": False})):
            method = Gaussian(options.encoder, seed=seed, device=options.device, **settings)
            method.learn(first)
            method.learn(later)
            answers = zip(method.predict(exam), exam, strict=True)
            runs[variant].append(round(100 * mean(p == row.relation for p, row in answers), 2))
    table[name] = runs | {"gain": round(mean(runs["default"]) - mean(runs["not adapted"]), 2)}
    record("adaptation", options, {"data": "FewRel validation", "seeds": SEEDS, "accuracy": table})
