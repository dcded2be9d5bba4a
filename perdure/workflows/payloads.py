"""Payloads are JSON that a person can read in Temporal's UI. Defaults are left out, and the rare bulky one, such as
the state of a wide run, is compressed to stay clear of Temporal's size limit."""

import dataclasses
import zlib
from typing import Any, TypeVar, overload

from pydantic import TypeAdapter
from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    BinaryNullPayloadConverter,
    CompositePayloadConverter,
    DataConverter,
    EncodingPayloadConverter,
)

COMPRESS_ABOVE = 256_000

_T = TypeVar("_T")
_adapters: dict[object, TypeAdapter[Any]] = {}


@overload
def adapter(kind: type[_T]) -> TypeAdapter[_T]: ...
@overload
def adapter(kind: object) -> TypeAdapter[Any]: ...
def adapter(kind: Any) -> TypeAdapter[Any]:
    if kind not in _adapters:
        _adapters[kind] = TypeAdapter(kind)
    return _adapters[kind]


class _Json(EncodingPayloadConverter):
    @property
    def encoding(self) -> str:
        return "json/plain"

    def to_payload(self, value: Any) -> Payload:
        data = adapter(type(value) if dataclasses.is_dataclass(value) else Any).dump_json(value, exclude_defaults=True)
        if len(data) > COMPRESS_ABOVE:
            return Payload(metadata={"encoding": b"json/zlib"}, data=zlib.compress(data, 1))
        return Payload(metadata={"encoding": b"json/plain"}, data=data)

    def from_payload(self, payload: Payload, type_hint: type | None = None) -> Any:
        data = zlib.decompress(payload.data) if payload.metadata["encoding"] == b"json/zlib" else payload.data
        return adapter(type_hint or Any).validate_json(data)


class _CompressedJson(_Json):
    @property
    def encoding(self) -> str:
        return "json/zlib"


class _Converter(CompositePayloadConverter):
    def __init__(self) -> None:
        super().__init__(BinaryNullPayloadConverter(), _Json(), _CompressedJson())


CONVERTER = dataclasses.replace(DataConverter.default, payload_converter_class=_Converter)
