"""What the measure_*.py scripts share: their options, and a JSON file that names its conditions."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch

import cre_nb

BERT = "google-bert/bert-base-uncased"


def parse(description: str | None, encoder: str, **more: object) -> argparse.Namespace:
    """The command line's options; `more` adds some, with their defaults."""
    parser = argparse.ArgumentParser(description=description)
    defaults = {"encoder": encoder, "device": "auto", "out": "results/measurements"} | more
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    return parser.parse_args()


def short(options: argparse.Namespace) -> str:
    """The encoder, in a word for a file's name."""
    return "minilm" if "MiniLM" in options.encoder else Path(options.encoder).name.split("-")[0]


def new_model(method: str, options: argparse.Namespace) -> "cre_nb.RelationExtractor":
    """A model with its default settings."""
    return cre_nb.RelationExtractor(method, options.encoder, device=options.device)


def device_name(device: str) -> str:
    """The processor or GPU."""
    from cre_nb.encoder.hardware import Hardware  # measure_crossre.py also runs on 0.2.1

    return Hardware.choose(device).name


def record(name: str, options: argparse.Namespace, figures: dict) -> None:
    """Write `figures` to NAME.json, beside the command and the hardware that gave them."""
    conditions = {
        "command": " ".join(["python", f"tools/{Path(sys.argv[0]).name}", *sys.argv[1:]]),
        "encoder": options.encoder,
        "device": figures.get("device") or device_name(options.device),
        "CPU instructions": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    path = Path(options.out, f"{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(conditions | figures, indent=1) + "\n", encoding="utf-8")


def among_unrelated(
    score: np.ndarray, right: np.ndarray, unrelated: np.ndarray, cut: float
) -> dict:
    """Precision and recall in percent, accepting scores from `cut`, if 80% of pairs are unrelated.

    `score` and `right` describe the related pairs, and `unrelated` holds the other pairs' scores.
    """
    found, wrongly = (right & (score >= cut)).mean(), (unrelated >= cut).mean()
    precision = 0.2 * found / (0.2 * (score >= cut).mean() + 0.8 * wrongly)
    figures = {"precision": precision, "recall": found, "unrelated accepted": wrongly}
    return {name: round(100 * float(value), 1) for name, value in figures.items()}
