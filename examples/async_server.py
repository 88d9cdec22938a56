"""One asyncio process serves a jitted model to hundreds of requests at once, with the standard library alone.

    python examples/async_server.py weights.npz 8000
    curl localhost:8000 --data '[0.1, -0.3, 0.2]'

The file has the matrices `hidden` and `output` of a small classifier, and the answer is each class's probability.
While a request awaits its result the event loop serves the others, and the daemon puts their work into shared
submissions. A request that times out leaves nothing behind.
"""

import asyncio
import contextlib
import json
import sys
from http import HTTPStatus
from typing import Any

import numpy as np

import vkfuse as vf

TIMEOUT_S = 120
MAX_BODY_NBYTES = 1 << 20


@vf.jit
def classify(features: vf.Array, hidden: vf.Array, output: vf.Array) -> vf.Array:
    return vf.nn.softmax(vf.nn.relu(features @ hidden) @ output, -1)


async def read_body(reader: asyncio.StreamReader) -> bytes:
    lines = (await reader.readuntil(b"\r\n\r\n")).lower().splitlines()
    nbytes = int(dict(line.partition(b":")[::2] for line in lines).get(b"content-length", 0))
    if nbytes > MAX_BODY_NBYTES:
        raise ValueError(f"the body may have {MAX_BODY_NBYTES} bytes")
    return await reader.readexactly(nbytes)


async def answer(reader: asyncio.StreamReader, hidden: vf.Array, output: vf.Array) -> tuple[HTTPStatus, Any]:
    try:
        async with asyncio.timeout(TIMEOUT_S):
            features = np.asarray(json.loads(await read_body(reader)), np.float32)
            if features.shape != hidden.shape[:1] or not np.isfinite(features).all():
                raise ValueError(f"the body must be a list of {len(hidden)} finite numbers")
            probabilities = await classify(vf.asarray(features), hidden, output).numpy_async()
    except (ValueError, TypeError, EOFError, asyncio.LimitOverrunError) as error:
        return HTTPStatus.BAD_REQUEST, {"error": str(error)}
    except (vf.Error, TimeoutError) as error:
        return HTTPStatus.SERVICE_UNAVAILABLE, {"error": repr(error)}
    return HTTPStatus.OK, probabilities.tolist()


async def serve(hidden: vf.Array, output: vf.Array, port: int) -> None:
    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            status, body = await answer(reader, hidden, output)
            head = f"HTTP/1.0 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n\r\n"
            writer.write((head + json.dumps(body)).encode())
            await writer.drain()

    async with await asyncio.start_server(handle, "127.0.0.1", port, backlog=1024) as server:
        print(f"listening on port {server.sockets[0].getsockname()[1]}", flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    with np.load(sys.argv[1]) as weights:
        layers = [vf.asarray(weights[name].astype(np.float32)) for name in ("hidden", "output")]
    asyncio.run(serve(layers[0], layers[1], int(sys.argv[2])))
