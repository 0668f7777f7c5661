"""Embed sentences in a stream of batches, then search them by meaning.

python examples/search.py "something to eat" --sentences notes.txt
"""

import argparse
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import batched
from pathlib import Path

import anyio
import numpy as np
from minilm import SENTENCES, Array, MiniLM, read_sentences, unit_vectors

import headrace

QUERIES = ("How do I make a loaf rise?", "My laptop will not start", "What lives in the deep sea?")


async def embed(engine: headrace.Engine, model: MiniLM, texts: Sequence[str], batch_size: int = 16) -> Array:
    in_flight: deque[dict[str, Array]] = deque()

    def batches() -> Iterator[dict[str, Array]]:
        for batch in batched(texts, batch_size):
            in_flight.append(model.tokenize(batch))
            yield in_flight[-1]

    # The next batch is tokenized and uploaded while this one runs. Results come in the order of the batches.
    async with engine.stream(batches()) as results:
        return np.concatenate([unit_vectors(in_flight.popleft(), outputs) async for outputs in results])


async def search(model: MiniLM, sentences: Sequence[str], queries: Sequence[str]) -> None:
    async with headrace.Engine.open(model.file) as engine:
        print(f"Embedding {len(sentences)} sentences on {engine.device.name}")
        index = await embed(engine, model, sentences)
        for query, vector in zip(queries, await embed(engine, model, queries), strict=True):
            print(f"\n{query}")
            scores = index @ vector
            for row in np.argsort(-scores)[:3]:
                print(f"  {scores[row]:.3f}  {sentences[row]}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Search sentences by meaning.")
    parser.add_argument("queries", nargs="*", default=QUERIES)
    parser.add_argument("--sentences", type=Path, default=SENTENCES, help="a text file with a sentence on each line")
    arguments = parser.parse_args()
    anyio.run(search, MiniLM(), read_sentences(arguments.sentences), arguments.queries)
