"""Web workers search one resident matrix of embeddings, one to a row, by cosine similarity.

    EMBEDDINGS=vectors.npy gunicorn --preload --workers 4 --pythonpath examples search_server:app
    curl localhost:8000 --data '{"vector": [0.1, -0.3, 0.2], "k": 5}'

With --preload, gunicorn's first process publishes the matrix before it forks, so any number of workers cost one copy.
Each request looks it up by name: publishing a new matrix takes effect at once, and so does a restarted daemon's copy.
"""

import json
import os
from collections.abc import Iterable
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np

import vkfuse as vf

NAME = "embeddings"


def unit(vectors: vf.Array) -> vf.Array:
    return vectors / vf.maximum(vf.sqrt((vectors * vectors).sum(axis=-1, keepdims=True)), 1e-30)


def search(vector: list[float], k: int = 10) -> dict[str, Any]:
    matrix, query = vf.lookup(NAME), np.asarray(vector, np.float32)
    if query.shape != matrix.shape[1:] or not np.isfinite(query).all():
        raise ValueError(f"vector must be {matrix.shape[1]} finite numbers")
    scores, rows = vf.topk(matrix @ unit(vf.asarray(query)), min(k, len(matrix)))
    vf.eval(scores, rows)
    return {"rows": rows.tolist(), "scores": scores.tolist()}


def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    try:
        status, answer = "200 OK", search(**json.loads(environ["wsgi.input"].read()))
    except (ValueError, TypeError) as error:
        status, answer = "400 Bad Request", {"error": str(error)}
    except vf.Error as error:
        status, answer = "503 Service Unavailable", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]


vf.publish(NAME, unit(vf.asarray(np.load(os.environ["EMBEDDINGS"]).astype(np.float32))), persist=True)
