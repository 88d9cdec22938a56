"""Web workers turn text into unit vectors with all-MiniLM-L6-v2, and share one copy of its weights.

    pip install '.[onnx]' gunicorn huggingface-hub tokenizers
    gunicorn --workers 4 --pythonpath examples embedding_server:app
    curl localhost:8000 --data '{"text": "A cat sits on the mat."}'

The first start downloads the model, 90 MB. It works with and without --preload, and goes on after the daemon restarts.
Text beyond 256 tokens is cut off, as sentence-transformers does for this model.
"""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import vkfuse as vf
from vkfuse.onnx import InferenceSession

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
MAX_BODY_NBYTES = 1 << 20


def load_tokenizer() -> Any:
    """Its file asks for exactly 128 tokens, and padding would only cost time."""
    settings = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())
    settings["padding"], settings["truncation"]["max_length"] = None, MAX_TOKENS
    loaded = Tokenizer.from_str(json.dumps(settings))
    return loaded.compile() if hasattr(loaded, "compile") else loaded  # tokenizers 1.0 added this step


tokenizer = load_tokenizer()
session = InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


@vf.jit
def embed(ids: vf.Array) -> vf.Array:
    """The model, the mean over tokens and the scaling are one plan, so only the vector leaves the device."""
    outputs = session(input_ids=ids, attention_mask=vf.ones_like(ids), token_type_ids=vf.zeros_like(ids))
    mean = outputs["last_hidden_state"][0].mean(axis=0)
    return mean / vf.sqrt((mean * mean).sum())


def vector_of(ids: np.ndarray) -> Any:
    # A request changes nothing, so one that meets a restart of the daemon can be sent again.
    with contextlib.suppress(vf.Error):
        return embed(ids).tolist()
    return embed(ids).tolist()


def ids_of(environ: WSGIEnvironment) -> np.ndarray:
    if len(body := environ["wsgi.input"].read(MAX_BODY_NBYTES + 1)) > MAX_BODY_NBYTES:
        raise ValueError(f"the body may have at most {MAX_BODY_NBYTES} bytes")
    match json.loads(body):
        case {"text": str(text)}:
            text.encode()  # JSON can spell half a surrogate pair, which the tokenizer cannot take
            return np.array([tokenizer.encode(text).ids])
    raise ValueError('the body must be {"text": "..."}')


def app(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
    try:
        status, answer = "200 OK", {"vector": vector_of(ids_of(environ))}
    except vf.Error as error:
        status, answer = "503 Service Unavailable", {"error": str(error)}
    except ValueError as error:
        status, answer = "400 Bad Request", {"error": str(error)}
    start_response(status, [("Content-Type", "application/json")])
    return [json.dumps(answer).encode()]
