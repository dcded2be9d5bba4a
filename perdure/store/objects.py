"""Objects in S3-compatible storage, each known by `bucket/key`. Whatever goes wrong there counts as an outage."""

import asyncio
import hashlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from perdure.errors import Unavailable
from perdure.settings import S3

_T = TypeVar("_T")
_THREADS = 8


class Objects:
    def __init__(self, settings: S3 | None) -> None:
        self._settings = settings
        # Threads of its own, or calls that wait out an outage would keep all other work from the shared ones.
        self._threads = ThreadPoolExecutor(_THREADS, "s3")

    async def put(self, location: str, content: bytes) -> None:
        await self._call(lambda: self._client.put_object(**_named(location), Body=content))

    async def get(self, location: str, ref: str) -> bytes | None:
        """None if the object is gone, or is not what was stored."""

        def fetch() -> bytes | None:
            try:
                content: bytes = self._client.get_object(**_named(location))["Body"].read()
            except self._client.exceptions.NoSuchKey:
                return None
            return content if hashlib.sha256(content).hexdigest() == ref else None

        return await self._call(fetch)

    async def delete(self, location: str) -> None:
        await self._call(lambda: self._client.delete_object(**_named(location)))

    async def check(self, bucket: str) -> None:
        await self._call(lambda: self._client.head_bucket(Bucket=bucket))

    async def _call(self, work: Callable[[], _T]) -> _T:
        if self._settings is None:
            raise _down("A file is kept in S3, and this process has no PERDURE_S3_BUCKET. Set it again.")
        return await asyncio.get_running_loop().run_in_executor(self._threads, _sorted, work)

    @cached_property
    def _client(self) -> Any:
        import boto3
        from botocore.config import Config

        settings = self._settings
        assert settings is not None
        config = Config(
            connect_timeout=5,
            read_timeout=20,
            retries={"total_max_attempts": 1},  # Temporal tries a step again, and the client a request.
            max_pool_connections=_THREADS,
            # Not every S3-compatible server knows the newer checksums. What is read is checked against its hash.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        return boto3.Session(settings.key_id, settings.secret, region_name=settings.region).client(
            "s3", endpoint_url=settings.url, config=config
        )


def _named(location: str) -> dict[str, str]:
    bucket, _, key = location.partition("/")
    return {"Bucket": bucket, "Key": key}


def _sorted(work: Callable[[], _T]) -> _T:
    """The library's own messages are left out, since a server may quote the request and its key's id."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return work()
    except ClientError as error:
        code = error.response.get("Error", {}).get("Code", "an error")
        raise _down(f"S3 answered {code}. If that lasts, check the bucket and the PERDURE_S3_ settings.") from None
    except BotoCoreError as error:
        raise _down(f"S3 cannot be used ({type(error).__name__}). Try again shortly.") from None


def _down(message: str) -> Unavailable:
    return Unavailable(message, code="s3-down")
