"""The text examples, run as a user runs them, on the downloaded all-MiniLM-L6-v2."""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

pytestmark = pytest.mark.online
EXAMPLES = Path(__file__).parent.parent / "examples"
ANSWERS = {
    "How do I make a loaf rise?": "Yeast",
    "My laptop will not start": "If the computer does not power on",
    "What lives in the deep sea?": "Anglerfish",
}


def reference_vectors(texts):
    """ONNX Runtime on each text alone, so with no padding."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")).compile()
    for text in texts:
        ids = np.array([tokenizer.encode(text, padding=None).ids])
        (states,) = session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0})
        mean = states[0].mean(axis=0, dtype=np.float64)
        yield mean / np.linalg.norm(mean)


def test_search_finds_sentences_by_meaning_with_the_right_scores():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "search.py"], text=True)
    blocks = [block.splitlines() for block in printed.split("\n\n")[1:]]
    assert [block[0] for block in blocks] == list(ANSWERS)
    for query, *hits in blocks:
        scores, sentences = zip(*(hit.split(maxsplit=1) for hit in hits), strict=True)
        assert sentences[0].startswith(ANSWERS[query])
        asked, *found = reference_vectors([query, *sentences])
        np.testing.assert_allclose(np.float64(scores), np.array(found) @ asked, atol=6e-4)  # three decimals


def test_service_answers_each_client_and_outlives_a_rude_one():
    with ExitStack() as stack:
        command = [sys.executable, EXAMPLES / "service.py", "--port", "0"]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.terminate)
        address = ("127.0.0.1", int(server.stdout.readline().rpartition(":")[2]))
        with socket.create_connection(address) as rude:
            rude.sendall(b"\xff\xfe\n" + b"no end of line" * 1000)
        clients = {query: stack.enter_context(socket.create_connection(address)) for query in ANSWERS}
        for query, client in clients.items():
            client.sendall(f"{query}\n".encode())
        for query, client in clients.items():
            assert stack.enter_context(client.makefile()).readline().startswith(ANSWERS[query])
