"""The table's rows for the command line, each timed from process start to exit."""

import subprocess
import sys
import tempfile
import time

from benchmarks.turns import OURS, Benchmark, Job

COMMANDS = {
    "`train quickstart`, one epoch": "train quickstart --set=epochs=1 --out=run",
    "`train` again, once finished": "train quickstart --set=epochs=1 --out=run",
    "`evaluate`, 1,000 images": "evaluate run",
    "`predict`, one photo": "predict run {photo}",
    "`explain`, one photo": "explain run {photo} --out=maps",
    "`export` to SavedModel": "export run --out=served",
    "`export` to LiteRT": "export run --format=litert --out=served.tflite",
    "`export` to ONNX": "export run --format=onnx --out=served.onnx",
    "`describe efficientnet --phi=2`": "describe efficientnet --phi=2",
}
_STUDY = "study study-small --data=sample --data=sample:classes=5 --set=steps=1 --set=repeats=0"
EXPERIMENTS = {
    "`study`, 2 trials of one step": f"{_STUDY} --set=networks=1 --out=few",
    "`study`, 20 trials of one step": f"{_STUDY} --set=networks=10 --out=many",
    "`compare`, 4 trials of one step": "compare compare-depth --data=sample --set=steps=1 "
    "--set=schedule=linear --set=seeds=1 --set=scaling.depth=0.2 --set=scaling.width=0.5",
    "`search search-quick`, trials of 4 steps": "search search-quick --set=steps=4",
}


def list_jobs(arguments):
    photo = next(arguments.photos.resolve().glob("*/*.jpg"))
    for commands in (COMMANDS, EXPERIMENTS):
        benchmark = Benchmark(OURS, time_commands, {"commands": commands, "photo": str(photo)})
        yield Job("command", dict.fromkeys(commands), [benchmark])


def time_commands(commands, photo):
    """Run `commands` in order in a temporary directory, and return the seconds of each."""
    times = {}
    with tempfile.TemporaryDirectory() as cwd:
        for row, command in commands.items():
            argv = [word.format(photo=photo) for word in command.split()]
            start = time.perf_counter()
            subprocess.run([sys.executable, "-m", "keras_scaled", *argv], cwd=cwd, check=True)
            times[row] = time.perf_counter() - start
    return times
