"""Tell 40 learned FewRel relations from 40 unseen ones, on validation rows.

Writes results/measurements/unseen.json.
"""

import numpy as np
from measuring import among_unrelated, parse, record
from sklearn.metrics import roc_auc_score

from cre_nb import RelationExtractor
from cre_nb.calibration import calibration_error
from cre_nb.protocol import load_dataset

options = parse(__doc__, encoder="google-bert/bert-base-uncased", seed=2021)
data = load_dataset("fewrel", "val")
model = RelationExtractor(encoder=options.encoder, device=options.device, seed=options.seed)
for task in data.tasks(options.seed)[:5]:
    model.learn([row for relation in task for row in data.train[relation]])

rows = [row for relation in data.relations for row in data.test[relation]]
found = model.predict(rows, reject=False)
score = np.array([prediction.score for prediction in found])
right = np.array([p.relation == row.relation for p, row in zip(found, rows, strict=True)])
known, fitted = np.isin([row.relation for row in rows], model.relations), model.known.calibration
figures = {
    "data": "FewRel validation, 40 relations learned and 40 unseen",
    "seed": options.seed,
    "accuracy on known relations": round(100 * right[known].mean(), 1),
    "AUROC": round(roc_auc_score(known, score), 4),
    "calibration error on known relations": round(calibration_error(score[known], right[known]), 4),
    "calibration error on all rows": round(calibration_error(score, right), 4),
}
for name, cut in (("predict", fitted.threshold), ("extract", fitted.extract_threshold)):
    figures[name] = among_unrelated(score[known], right[known], score[~known], cut)
record("unseen", options, figures)
