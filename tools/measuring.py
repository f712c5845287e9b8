"""What the measure_*.py scripts share: their options, and a JSON file that names its conditions."""

import argparse
import json
import sys
from pathlib import Path

import torch

from cre_nb.hardware import Hardware


def parse(description: str | None, encoder: str, **more: object) -> argparse.Namespace:
    """The command line's options; `more` adds some, with their defaults."""
    parser = argparse.ArgumentParser(description=description)
    defaults = {"encoder": encoder, "device": "auto", "out": "results/measurements"} | more
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", default=default, type=type(default))
    return parser.parse_args()


def record(name: str, options: argparse.Namespace, figures: dict) -> None:
    """Write `figures` to NAME.json, beside the command and the hardware that gave them."""
    conditions = {
        "command": " ".join(["python", f"tools/{Path(sys.argv[0]).name}", *sys.argv[1:]]),
        "encoder": options.encoder,
        "device": Hardware.choose(options.device).name,
        "threads": torch.get_num_threads(),
        "torch": torch.__version__,
    }
    path = Path(options.out, f"{name}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(conditions | figures, indent=1) + "\n", encoding="utf-8")
