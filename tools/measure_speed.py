"""Time each feature through Python and the command line, with its peak memory.

The baseline is transformers as its docs teach it: fp32, batches of 32 as they come, padded to the
longest. Every case runs in a process of its own (Linux or macOS). The sentences come from
Re-DocRED-40, CrossRE where they are annotated, and FewRel for the GPU.
Writes results/measurements/speed-SECTION.json.
"""

import csv
import itertools
import multiprocessing
import os
import random
import statistics
import subprocess
import sys
import time
from argparse import Namespace
from ast import literal_eval
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers
from measuring import parse, record

from cre_nb import Example, RelationExtractor, read
from cre_nb.benchmark.run import Evaluator, peak_bytes
from cre_nb.datasets import load_fewrel
from cre_nb.encoder.hardware import find_device
from cre_nb.encoder.transformer import load_pretrained
from cre_nb.extractor.crossre import load_crossre
from cre_nb.learning.plugins import find_method, methods
from cre_nb.methods.gaussian.frozen import chunks_of
from cre_nb.protocol import load_dataset
from cre_nb.spectral import SpectralProbe
from cre_nb.toy import TAILS, tiny_encoder, toy_examples

CRE = "from cre_nb.cli import main; main()"
SMALL = "sentence-transformers/all-MiniLM-L6-v2"
Case = Iterator[tuple[str, int, Callable[[], object]]]  # what, on how many rows, and the work


def write(path: Path, rows: Iterable[Example]) -> Path:
    """Save rows as a user's CSV file."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "head", "head_start", "tail", "tail_start", "relation"])
        writer.writerows(
            (r.text, r.head.text, r.head.start, r.tail.text, r.tail.start, r.relation) for r in rows
        )
    return path


def generated(count: int, relations: int) -> Iterator[Example]:
    """Distinct toy rows, for sizes that no data set reaches."""
    for number, row in zip(
        range(count), itertools.cycle(toy_examples(list(TAILS), 101)), strict=False
    ):
        yield Example(f"{row.text} {number}", row.head, row.tail, f"r{number % relations}")


def _child(case: Callable[..., Case], arguments: tuple) -> list[dict]:
    found = []
    for what, rows, work in case(*arguments):
        times = []
        for _ in range(15 if what.startswith("one ") else 1):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        found.append(
            _line(what, "Python", rows, statistics.median(times), peak_bytes(torch.device("cpu")))
        )
    return found


def _line(what: str, interface: str, rows: int, seconds: float, peak: int) -> dict:
    line = {"what": what, "interface": interface, "rows": rows, "seconds": round(seconds, 4)}
    print(line, file=sys.stderr)
    return line | {"peak MB": round(peak / 1e6)}


def python(case: Callable[..., Case], *arguments: object) -> list[dict]:
    """Time each piece of work that `case` yields, in a new process."""
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(_child, (case, arguments))


def command(what: str, rows: int, *words: object, code: str = CRE) -> list[dict]:
    """Time `code`, start-up included. A small launcher keeps our own memory out of its peak."""
    launcher = (
        "import resource as r, subprocess as s, sys, time; t = time.perf_counter();"
        "s.run(sys.argv[1:], stdout=s.DEVNULL, stderr=s.DEVNULL, check=True);"
        "print(time.perf_counter() - t, r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    )
    cre = [sys.executable, "-c", code, *map(str, words)]
    seconds, peak = subprocess.check_output([sys.executable, "-c", launcher, *cre]).split()
    return [
        _line(
            what,
            "command line",
            rows,
            float(seconds),
            int(peak) * (1 if sys.platform == "darwin" else 1024),
        )
    ]


def notebook(setup: str, cells: list[tuple[str, int, str]]) -> list[dict]:
    """Time each (what, rows, expression) in a Jupyter kernel after `setup`, with its display."""
    from nbclient import NotebookClient
    from nbformat import v4

    timed = "t = time.perf_counter(); display({}); time.perf_counter() - t, peak_bytes(cpu)"
    setup += "\nimport time, torch; from cre_nb.benchmark.run import peak_bytes"
    setup += "; cpu = torch.device('cpu')"
    sources = [setup, *(timed.format(expression) for _, _, expression in cells)]
    book = v4.new_notebook(cells=[v4.new_code_cell(source) for source in sources])
    NotebookClient(book, timeout=None).execute()
    return [
        _line(what, "notebook", rows, *literal_eval(cell.outputs[-1].data["text/plain"]))
        for (what, rows, _), cell in zip(cells, book.cells[1:], strict=True)
    ]


def baseline(name: str, device: str, rows: list[Example], train: bool) -> Case:
    """Plain transformers on the bare sentences."""
    tokenizer, model = load_pretrained(name, dtype=torch.float32)
    model.to(on := find_device(device)).train(train)
    optimiser, texts = torch.optim.AdamW(model.parameters()), [row.text for row in rows]

    def run(texts: list[str]) -> None:
        for start in range(0, len(texts), 32):
            batch = tokenizer(texts[start : start + 32], padding=True, return_tensors="pt").to(on)
            with torch.set_grad_enabled(train):
                value = model(**batch).last_hidden_state[:, 0].square().mean()
            if train:
                value.backward()
                optimiser.step()
                optimiser.zero_grad()
            value.item()

    if not train:
        yield "one prediction, baseline", 1, lambda: run(texts[:1])
    yield f"{'train' if train else 'predict'}, baseline", len(texts), lambda: run(texts)


def first_month(name: str, device: str, folder: Path) -> Case:
    """A new model."""
    model = RelationExtractor(encoder=name, device=device)
    yield "learn a new model", 1000, lambda: model.learn(folder / "first.csv")
    yield "save", 1000, lambda: model.save(folder / "model")
    other, music = RelationExtractor(encoder=name, device=device), load_crossre().train["music"]
    yield "learn a new model from annotated sentences", len(music), lambda: other.learn(music)


def using(device: str, folder: Path, rows: list[Example], others: list[Example]) -> Case:
    """A saved model."""
    yield "load", 1000, lambda: RelationExtractor.load(folder / "model", device)
    model, text = (
        RelationExtractor.load(folder / "model", device),
        " ".join(r.text for r in rows[:20]),
    )
    yield "one prediction", 1, lambda: model.predict(rows[:1])
    yield "predict", len(rows), lambda: model.predict(rows)
    yield "tokenise", len(others), lambda: model.method.tokenize(others)
    model.extract("Ada founded Acme.")
    yield "extract (rows are sentences)", 20, lambda: model.extract(text)
    yield "learn more rows", 100, lambda: model.learn(folder / "more.csv")


def without_bf16(name: str, device: str, known: list[Example], rows: list[Example]) -> Case:
    """What most laptops do."""
    (model := RelationExtractor(encoder=name, device=device, precision="fp32")).learn(known)
    yield "predict in fp32", len(rows), lambda: model.predict(rows)


def model_section(folder: Path, rows: list[Example], options: Namespace) -> list[dict]:
    """A practitioner's day, with the default encoder."""
    first, more = (
        write(folder / "first.csv", rows[:1000]),
        write(folder / "more.csv", rows[1000:1100]),
    )
    many = rows[1100:2100]
    (folder / "text.txt").write_text(" ".join(row.text for row in many[:20]), encoding="utf-8")
    model, device = folder / "model", ("--device", options.device)
    lines = python(first_month, options.encoder, options.device, folder)
    lines += python(baseline, options.encoder, options.device, many[: len(many) // 4], False)
    lines += python(using, options.device, folder, many, rows[2100:])
    lines += python(without_bf16, options.encoder, options.device, rows[:100], many[:250])
    lines += command("import torch, and no more", 0, code="import torch")
    lines += command("predict", 1, "predict", model, write(folder / "one.csv", many[:1]), *device)
    lines += command("predict", 100, "predict", model, more, *device)
    lines += command("predict", 1000, "predict", model, first, *device)
    lines += command(
        "extract (rows are sentences)", 20, "extract", model, folder / "text.txt", *device
    )
    lines += command("learn more rows", 100, "learn", model, more, *device)
    lines += notebook(
        f"import cre_nb; m = cre_nb.RelationExtractor.load({str(model)!r}, {options.device!r})",
        [
            ("predict", 100, f"m.predict({str(more)!r})"),
            ("predict", 1000, f"m.predict({str(first)!r})"),
        ],
    )
    kept = sum(path.stat().st_size for path in model.glob("state-*/*"))
    return [
        *lines,
        {"what": "saved beyond the encoder, with the way back", "MB": round(kept / 1e6)},
    ]


def throughput(name: str, device: str, folder: Path, rows: list[Example], count: int) -> Case:
    """Text in and labels out, and the baseline in the same process."""
    model = RelationExtractor(encoder=name, device=device, adapt=False)
    model.learn(rows)
    model.save(folder / "model")
    many = [row.unlabelled() for row in random.Random(0).sample(load_fewrel(), count)]
    path, tokens = write(folder / "many.csv", many), model.method.tokenize(many)
    yield "load", len(rows), lambda: RelationExtractor.load(folder / "model", device)
    yield "one prediction", 1, lambda: model.predict(many[:1])
    # Each gets a model that has not met these words.
    first, second = (RelationExtractor.load(folder / "model", device) for _ in range(2))
    yield "predict a CSV file", count, lambda: deque(first.stream(path), maxlen=0)
    yield "predict a list", count, lambda: second.predict(many)
    yield "encode alone", count, lambda: model.method.features(tokens).sum().item()
    yield from baseline(name, device, many[: count // 8], train=False)


def gpu_section(folder: Path, rows: list[Example], options: Namespace) -> list[dict]:
    """A large file, which is where a GPU pays."""
    return python(throughput, options.encoder, options.device, folder, rows, options.rows)


def training(name: str, device: str, rows: list[Example]) -> Case:
    """One method's whole work on two small tasks."""
    adapt = {"adapt": True} if name.startswith("gaussian") else {}  # by default, too few rows
    method = find_method(name)(SMALL, device=device, epochs=1, **adapt)
    names = sorted({str(row.relation) for row in rows})[:4]
    groups = [[row for row in rows if row.relation == relation][:25] for relation in names]
    tasks = [groups[0] + groups[1], groups[2] + groups[3]]
    yield (
        f"{name}: two tasks, one epoch",
        sum(map(len, tasks)),
        lambda: ([*map(method.learn, tasks)], method.ready()),
    )


def shared_loop(device: str, rows: list[Example]) -> Case:
    """The one training loop, at the baseline's batch size."""
    method = find_method("finetune")(SMALL, device=device, epochs=1, batch_size=32)
    yield "train", len(rows), lambda: method.learn(rows)


def spectra(device: str) -> Case:
    """The spectral probe after one task, without training."""
    data, method = (
        load_dataset("redocred40"),
        find_method("gaussian")(SMALL, device=device, adapt=False),
    )
    [task, *_], evaluator = data.tasks(2021), Evaluator(method, data)
    method.learn(rows := [row for relation in task for row in data.train[relation]])
    evaluator.extend(task)
    yield "spectral analysis of one task", len(rows), lambda: SpectralProbe()(evaluator, [task])


def training_section(folder: Path, rows: list[Example], options: Namespace) -> list[dict]:
    """The loop and every method, with the small encoder."""
    lines = python(baseline, SMALL, options.device, rows[:320], True)
    lines += python(shared_loop, options.device, rows[:960]) + python(spectra, options.device)
    return lines + [
        line for name in sorted(methods()) for line in python(training, name, options.device, rows)
    ]


def reading(path: Path, count: int) -> Case:
    """A file into a list."""
    yield "read", count, lambda: read(path)


def files_section(folder: Path, rows: list[Example], options: Namespace) -> list[dict]:
    """What needs no encoder."""
    lines = command("--help", 0, "--help")
    for count in (100, 100_000):
        path = write(folder / "rows.csv", itertools.islice(itertools.cycle(rows), count))
        lines += python(reading, path, count) + command("check", count, "check", path)
    return lines + command("report on results/", 0, "report", "results", "--out", folder / "report")


def around_the_encoder(device: str, path: Path, count: int) -> Case:
    """The first case less the second is reading, tokenising and answering."""
    model = RelationExtractor(encoder=tiny_encoder(), device=device, adapt=False)
    model.learn(list(generated(3360, 80)))
    yield "predict a CSV file", count, lambda: deque(model.stream(path), maxlen=0)
    parts = [model.method.tokenize(chunk) for chunk in chunks_of(read(path))]
    yield "encode and score alone", count, lambda: [*map(model.method.scores, parts)]


def host_section(folder: Path, rows: list[Example], options: Namespace) -> list[dict]:
    """The work that a GPU has to wait for, on toy rows."""
    path = write(folder / "rows.csv", generated(options.rows, 80))
    return python(around_the_encoder, options.device, path, options.rows)


def growth_section(folder: Path, rows: list[Example], options: Namespace) -> list[dict]:
    """Toy rows and the tiny encoder, so that everything but the encoder is what is timed."""
    lines, device = [], ("--device", options.device)
    for count, relations in ((33_600, 1000), (336_000, 80), (33_600, 80)):
        path, model = (
            write(folder / "rows.csv", generated(count, relations)),
            folder / f"{count}-{relations}",
        )
        what = f"{relations} relations"
        lines += command(
            f"learn, {what}",
            count,
            "learn",
            model,
            path,
            "--encoder",
            tiny_encoder(),
            "--set",
            "adapt=false",
            *device,
        )
        lines[-1]["MB"] = round(
            sum(path.stat().st_size for path in model.glob("state-*/*")) / 1e6, 1
        )
        if count == 33_600:
            lines += command(f"predict, {what}", count, "predict", model, path, "--json", *device)
    path = write(folder / "rows.csv", generated(10**6, relations))
    return lines + command(f"predict, {what}", 10**6, "predict", model, path, "--json", *device)


if __name__ == "__main__":
    sections = {
        "files": files_section,
        "model": model_section,
        "training": training_section,
        "growth": growth_section,
        "host": host_section,
        "gpu": gpu_section,
    }
    usual = "files,model,training,growth,host"
    options = parse(__doc__, encoder="google-bert/bert-base-uncased", sections=usual, rows=50_000)
    multiprocessing.set_forkserver_preload(
        ["__main__", transformers.BertModel.__module__, "sklearn.cluster"]
    )
    os.environ["TQDM_DISABLE"] = "1"
    rows = [row for group in load_dataset("redocred40").train.values() for row in group]
    random.Random(0).shuffle(rows)
    encoders = {
        "files": None,
        "model": options.encoder,
        "gpu": options.encoder,
        "training": SMALL,
        "growth": "tiny, random",
        "host": "tiny, random",
    }
    for section in options.sections.split(","):
        with TemporaryDirectory() as folder:
            lines = sections[section](Path(folder), rows, options)
        record(f"speed-{section}", options, {"encoder": encoders[section], "cases": lines})
