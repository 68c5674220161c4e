"""Server reflection, by which a tool such as grpcurl learns the schema."""

from collections.abc import AsyncIterator
from functools import cache
from typing import Any

from google.protobuf import descriptor_pool, struct_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from saltern.contracts.openengine import schema
from saltern.frontends.grpc.call import Call, parse_small

# The two versions differ only in their names.
PATHS = tuple(
    f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
    for version in ("v1", "v1alpha")
)


async def reflect(call: Call) -> None:
    async def requests() -> AsyncIterator[schema.Message]:
        while (data := await call.receive()) is not None:
            yield parse_small(reflection_pb2.ServerReflectionRequest, data)

    async for response in _servicer().ServerReflectionInfo(requests(), None):
        await call.reply(response)


@cache
def _servicer() -> Any:
    files = (struct_pb2.DESCRIPTOR, schema.FILE, health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR)
    pool: Any = descriptor_pool.DescriptorPool()
    for file in files:
        pool.AddSerializedFile(file.serialized_pb)
    names = [service.full_name for file in files for service in file.services_by_name.values()]
    return reflection.aio.ReflectionServicer(names, pool)
