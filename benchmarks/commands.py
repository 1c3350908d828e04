"""Time each command and library call on a small and a large input, with its peak memory.

python -m benchmarks.commands MODEL LABELLED [--counts SMALL LARGE] [--only NAME ...]

MODEL is a finished study's best/, and LABELLED has a directory of images for each of its classes.
Each case is a new process, so its time includes the imports. A command calls the library function
of its name. The other calls run a ResNet-18, or an untrained `overlay`, at 96 pixels.
It exits with 1 if a case fails.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from random import Random

# This process never imports torch, because a child's peak memory starts from its parent's.
COMMAND = ["-c", "from weatherproof.cli import main; main()"]
LIBRARY_PROLOGUE = """
import sys, timm, torch, weatherproof
from torchvision import datasets, transforms
from weatherproof.variation.overlay import Overlay
transform = transforms.Compose([transforms.Resize((96, 96)), transforms.ToTensor()])
dataset = datasets.ImageFolder(sys.argv[1], transform)
network = timm.create_model("resnet18", num_classes=len(dataset.classes)).eval()
@torch.no_grad()
def run(function):
    for images, _ in torch.utils.data.DataLoader(dataset, 64):
        function(images)
"""
LIBRARY_CALLS = {
    "adapt": "weatherproof.predict_dataset(weatherproof.adapt(network, 'tent'), dataset)",
    "fit": "weatherproof.fit(network, dataset, epochs=1)",
    "predict_dataset": "weatherproof.predict_dataset(network, dataset)",
    "prepare_adapter": "weatherproof.prepare_adapter(weatherproof.adapt(network, 'eata'), dataset)",
    "adapted": "run(weatherproof.adapted(network, 16))",
    "forward_with_features": "run(lambda x: weatherproof.forward_with_features(network, x))",
    "Variation": "run(Overlay(width=16, batch_size=1, rate=1))",
}
# `{output}` is a path that does not exist yet. A case without `{images}` runs once.
CASES = {
    "init": [*COMMAND, "init", "{output}"],
    "predict": [*COMMAND, "predict", "{model}", "{images}"],
    "evaluate": [*COMMAND, "evaluate", "{model}", "{images}"],
    "monitor": [*COMMAND, "monitor", "{model}", "{images}"],
    "suggest": [*COMMAND, "suggest", "{model}", "{images}", "--count=8", "--sheet={output}.html"],
    "export": [*COMMAND, "export", "{model}", "{output}.onnx"],
    "export-int8": [*COMMAND, "export", "{model}", "{output}.onnx", "--int8", "{images}"],
    "distil": [*COMMAND, "distil", "{model}", "{images}", "--epochs=1", "--output={output}"],
    **{name: ["-c", LIBRARY_PROLOGUE + call, "{images}"] for name, call in LIBRARY_CALLS.items()},
}


def copy_sample(labelled: Path, output_directory: Path, image_count: int) -> None:
    """Copy a seeded sample of `labelled` with its class directories, repeating files if needed."""
    if not (files := sorted(labelled.glob("*/*.*"))):
        sys.exit(f"{labelled} has no class directories with images.")
    Random(0).shuffle(files)
    for index, file in enumerate(islice(cycle(files), image_count)):
        (directory := output_directory / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, directory / f"{index}{file.suffix}")


def measure_process(arguments: list[str]) -> tuple[str, str]:
    """Run Python. Return the cells of its time and memory, and its error message or ""."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        assert process.stderr
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    error = f"exit status {os.waitstatus_to_exitcode(status)}: {messages[-500:]}" if status else ""
    return f"{seconds:.1f} | {cpu_seconds:.1f} | {peak_bytes / 1e9:.2f}", error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--counts", type=int, nargs="+", default=[32, 320], help="of images")
    parser.add_argument("--only", nargs="+", choices=CASES, default=[*CASES])
    parser.add_argument("--reference", help="for `monitor`, if MODEL stores none")
    options = parser.parse_args()
    errors = []
    print("| Case | Images | Time (s) | CPU time (s) | Peak memory (GB) |\n| --- |" + " ---: |" * 4)
    with tempfile.TemporaryDirectory() as directory:
        for count in options.counts:
            copy_sample(options.labelled, Path(directory, str(count)), count)
        for name in options.only:
            for count in options.counts if "{images}" in CASES[name] else [0]:
                paths = {"images": f"{directory}/{count}", "output": f"{directory}/{name}-{count}"}
                arguments = [x.format(model=options.model, **paths) for x in CASES[name]]
                if name == "monitor" and options.reference:
                    arguments += ["--reference", options.reference]
                cells, error = measure_process(arguments)
                print(
                    f"| {name}{' (failed)' * bool(error)} | {count or ''} | {cells} |", flush=True
                )
                errors += [f"{name} on {count} images: {error}"] * bool(error)
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
