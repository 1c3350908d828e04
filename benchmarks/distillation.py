"""A distilled int8 model against its teacher: size, speed and accuracy at a site.

python -m benchmarks.distillation TEACHER DATASET SITE [--output DIR]

DATASET is a directory with train/, train-SITE/ and test-SITE/<class>/. A student that is already in
the output directory is reused. Times are the median CPU time of one image under onnxruntime on one
thread, with the files interleaved.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from PIL import Image

import weatherproof
from weatherproof.models.weights import WEIGHTS_FILE

TIMED_IMAGE_COUNT = 40


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("teacher", "dataset"):
        parser.add_argument(name, type=Path)
    parser.add_argument("site")
    parser.add_argument("--output", type=Path, help="results/distilled-SITE")
    parser.add_argument("--skip-teacher", action="store_true", help="time it, but do not score it")
    options = parser.parse_args()
    output = options.output or Path("results", f"distilled-{options.site}")
    site_images = options.dataset / f"train-{options.site}"
    if not (output / WEIGHTS_FILE).exists():
        start = time.process_time()
        print(
            weatherproof.distil(options.teacher, [options.dataset / "train", site_images], output)
        )
        print(f"Distillation took {time.process_time() - start:.0f} core-seconds.")
    exports = {
        "teacher": (options.teacher, None),
        "student": (output, None),
        "student-int8": (output, site_images),
    }
    session_options, sessions = onnxruntime.SessionOptions(), {}
    session_options.intra_op_num_threads = 1
    for name, (model, images) in exports.items():
        if not (file := output / f"{name}.onnx").exists():
            print(weatherproof.export(model, file, int8=bool(images), images=images))
        sessions[name] = onnxruntime.InferenceSession(file, session_options)

    files, rows = sorted(options.dataset.glob(f"test-{options.site}/*/*")), []
    for index, file in enumerate(files):
        feed = {"images": np.asarray(Image.open(file).convert("RGB"))[None]}
        for name, session in sessions.items():
            is_timed, is_scored = (
                index < TIMED_IMAGE_COUNT,
                name != "teacher" or not options.skip_teacher,
            )
            if is_timed or is_scored:
                start = time.process_time()
                is_correct = session.run(["class"], feed)[0][0] == file.parent.name
                milliseconds = 1000 * (time.process_time() - start)
                rows.append(
                    (
                        name,
                        100 * is_correct if is_scored else np.nan,
                        milliseconds if is_timed else np.nan,
                    )
                )
    table = pd.DataFrame(rows, columns=["model", "accuracy", "ms"]).groupby("model", sort=False)
    summary = table.agg({"accuracy": "mean", "ms": "median"})
    summary["speed-up"] = summary.ms["teacher"] / summary.ms
    summary["MB"] = [(output / f"{name}.onnx").stat().st_size / 1e6 for name in summary.index]
    print(summary.round(1))


if __name__ == "__main__":
    main()
