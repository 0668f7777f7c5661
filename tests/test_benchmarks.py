"""The benchmarks refuse wrong answers, survive a failing row, and read traces rightly. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

ROOT = Path(__file__).parent.parent
SMALL = """
<ir_version: 9, opset_import: ["" : 17]>
small (int64[batch, length] input_ids) => (float[batch, length] y) {
    numbers = Cast <to = 1> (input_ids)
    y = Sqrt(numbers)
}
"""


def benchmarks(*arguments):
    return subprocess.run([sys.executable, "-m", "benchmarks", *arguments], cwd=ROOT, capture_output=True, text=True)


def test_a_wrong_answer_or_a_broken_model_fails_its_own_row_only(tmp_path):
    for name in ("minilm", "bert_mini"):
        onnx.save(onnx.parser.parse_model(SMALL), tmp_path / f"{name}.onnx")
    np.savez(tmp_path / "bert_mini.answers8.npz", y=np.ones((8, 128), np.float32))
    (tmp_path / "bert_medium.onnx").write_text("not a model")
    saved = tmp_path / "rows.json"
    choice = ["-m", "bert_medium,bert_mini,minilm", "-r", "latency", "--rounds", "1"]
    done = benchmarks("--folder", tmp_path, "speed", "cpu", *choice, "--json", saved)
    rows = {row["data"]["model"]: row for row in json.loads(saved.read_text())}
    assert done.returncode == 1
    assert rows["bert_medium"]["verdict"] == "FAILED"
    assert "wrong outputs" in rows["bert_mini"]["error"]
    assert rows["bert_mini"]["value"] is None
    right = rows["minilm"]
    assert not right["error"]
    assert right["value"] == right["data"]["other"]["ms"][0] / right["data"]["ours"]["ms"][0]


def test_overlap_counts_only_work_that_shares_an_instant(tmp_path):
    def trace(name, *spans):
        events = [
            {"ph": "X", "cat": kind, "ts": start, "dur": end - start, "tid": queue, "args": {"batch": batch}}
            for kind, start, end, queue, batch in spans
        ]
        (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
        return tmp_path / name

    together = [("upload", 0, 10, 0, 2), ("kernel", 2, 20, 1, 1), ("download", 7, 9, 2, 0), ("kernel", 15, 30, 3, 1)]
    # Only ever two kinds at once, and the kernels that overlap are of different batches.
    apart = [("upload", 0, 7, 0, 2), ("kernel", 2, 20, 1, 1), ("download", 7, 9, 2, 0), ("kernel", 5, 30, 3, 3)]
    printed = benchmarks("overlap", trace("together.json", *together), trace("apart.json", *apart)).stdout
    assert [float(line.split(" µs")[0].split()[-1]) for line in printed.splitlines() if "µs" in line] == [2, 5, 0, 0]


def test_the_live_set_of_one_kernel_is_its_input_and_its_output(tmp_path):
    onnx.save(onnx.parser.parse_model(SMALL), tmp_path / "minilm.onnx")
    saved = tmp_path / "rows.json"
    done = benchmarks("--folder", tmp_path, "activations", "cpu", "-m", "minilm", "-b", "1000", "--json", saved)
    assert done.returncode == 0, done.stdout
    assert [row["data"]["live"] for row in json.loads(saved.read_text())] == [1000 * 128 * (8 + 4), 128 * (8 + 4)]
