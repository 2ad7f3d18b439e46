"""The response of `GET /v1/models`, in a format that OpenAI's clients also accept."""

from typing import Literal

from pydantic import Field

from streamweir.stream.request import Reasoning
from streamweir.stream.wire import Omittable, WireModel


class ModelPrice(WireModel):
    """US dollars per million tokens, for a prompt below any long-context threshold."""

    input: float
    output: float
    cache_read: float
    cache_write: float


class ModelInfo(WireModel):
    """`id` is a value for a request's `model`. An alias has the metadata of its first target."""

    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = Field(serialization_alias="owned_by")
    targets: Omittable[list[str]] = None
    context_window: Omittable[int] = None
    max_output_tokens: Omittable[int] = None
    inputs: Omittable[list[Literal["text", "image", "document", "audio", "video"]]] = None
    reasoning: Omittable[list[Reasoning]] = None
    price: Omittable[ModelPrice] = None


class ModelList(WireModel):
    object: Literal["list"] = "list"
    data: list[ModelInfo]
