"""What a session tells about its model, under ONNX Runtime's names."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A length is a number, a name, or None if the model says nothing about it."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]
