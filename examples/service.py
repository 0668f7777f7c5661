"""A small async app: a TCP server that answers each line with the sentence closest in meaning.

python examples/service.py --port 8765, and then: echo "something to eat" | nc -q 1 localhost 8765
"""

import argparse
import contextlib

import anyio
from anyio.abc import SocketAttribute, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream
from minilm import SENTENCES, MiniLM, read_sentences, unit_vectors
from search import embed

import headrace

LONGEST_LINE = 4096  # bytes
PATIENCE = 30  # seconds


async def serve(model: MiniLM, port: int) -> None:
    sentences = read_sentences(SENTENCES)
    async with headrace.Engine.open(model.file) as engine:
        index = await embed(engine, model, sentences)

        async def answer(question: str) -> str:
            batch = model.tokenize([question])
            # Every client shares the engine. A call that is cancelled leaves at once and harms no other.
            with anyio.move_on_after(PATIENCE), contextlib.suppress(headrace.BusyError):
                (vector,) = unit_vectors(batch, await engine.run(batch))
                return sentences[int((index @ vector).argmax())]
            return "Too busy; try again."

        async def talk(client: SocketStream) -> None:
            lines = BufferedByteReceiveStream(client)
            # A client that leaves, or never ends its line, loses only its own connection.
            with contextlib.suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, anyio.BrokenResourceError):
                async with client:
                    while True:
                        line = await lines.receive_until(b"\n", LONGEST_LINE)
                        await client.send(f"{await answer(line.decode(errors='replace'))}\n".encode())

        async with await anyio.create_tcp_listener(local_host="127.0.0.1", local_port=port) as listener:
            print(f"Listening on 127.0.0.1:{listener.extra(SocketAttribute.local_port)}", flush=True)
            await listener.serve(talk)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Answer each line with the sentence closest in meaning.")
    parser.add_argument("--port", type=int, default=8765, help="0 picks a free one")
    with contextlib.suppress(KeyboardInterrupt):
        anyio.run(serve, MiniLM(), parser.parse_args().port)
