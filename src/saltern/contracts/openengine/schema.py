"""The messages, enums and methods of `openengine.proto`.

They live in a pool of their own, so a program may also import stubs that it generated itself. So a
`Struct` field takes a dict, or `update`, but not an instance of `struct_pb2.Struct`.
"""

from dataclasses import dataclass
from enum import IntEnum
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2

REVISION = 1
RELEASE = "768a93c7b44e40f28c692ad0b471a8f2"  # the published id of v0.1.0

Message = Any  # the classes are made as this module loads, so a type checker cannot see them


def _load() -> Any:
    pool: Any = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
    compiled = resources.files(__package__).joinpath("openengine.binpb").read_bytes()
    (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled).file
    return pool.AddSerializedFile(file.SerializeToString())


FILE = _load()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(FILE.message_types_by_name[name])


def _enum(name: str) -> Any:
    """Its members go without their common prefix: `ErrorCode.INTERNAL`."""
    values = FILE.enum_types_by_name[name].values
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    return IntEnum(name, {value.name.removeprefix(prefix): value.number for value in values})


@dataclass(frozen=True, slots=True, kw_only=True)
class Method:
    service: str  # with its package
    name: str
    request: Any  # a message class, like the next
    response: Any
    streams: bool

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.name}"


METHODS = {
    method.name: Method(
        service=service.full_name,
        name=method.name,
        request=_message(method.input_type.name),
        response=_message(method.output_type.name),
        streams=method.server_streaming,
    )
    for service in FILE.services_by_name.values()
    for method in service.methods
}

AbortStatus = _enum("AbortStatus")
CandidateTokenSelectionMode = _enum("CandidateTokenSelectionMode")
EngineRole = _enum("EngineRole")
ErrorCode = _enum("ErrorCode")
FinishReason = _enum("FinishReason")
GuidedDecodingMode = _enum("GuidedDecodingMode")
HealthState = _enum("HealthState")
Modality = _enum("Modality")
StorageMedium = _enum("StorageMedium")

AbortRequest = _message("AbortRequest")
AbortResponse = _message("AbortResponse")
AllBlocksCleared = _message("AllBlocksCleared")
AllCandidates = _message("AllCandidates")
AllRequests = _message("AllRequests")
BlockRemoved = _message("BlockRemoved")
BlockStored = _message("BlockStored")
CandidateTokenSelection = _message("CandidateTokenSelection")
ChoiceConstraint = _message("ChoiceConstraint")
DeploymentCapacity = _message("DeploymentCapacity")
EngineError = _message("EngineError")
GenerateRequest = _message("GenerateRequest")
GenerateResponse = _message("GenerateResponse")
GenerationCapabilities = _message("GenerationCapabilities")
GenerationFinished = _message("GenerationFinished")
GetKvEventSourcesRequest = _message("GetKvEventSourcesRequest")
GetKvEventSourcesResponse = _message("GetKvEventSourcesResponse")
GetLoadRequest = _message("GetLoadRequest")
GetModelInfoRequest = _message("GetModelInfoRequest")
GetServerInfoRequest = _message("GetServerInfoRequest")
GuidedDecoding = _message("GuidedDecoding")
GuidedDecodingCapabilities = _message("GuidedDecodingCapabilities")
HealthCheck = _message("HealthCheck")
HealthRequest = _message("HealthRequest")
HealthResponse = _message("HealthResponse")
JsonObjectConstraint = _message("JsonObjectConstraint")
KvBlockHash = _message("KvBlockHash")
KvConnectorInfo = _message("KvConnectorInfo")
KvEndpoint = _message("KvEndpoint")
KvEvent = _message("KvEvent")
KvEventBatch = _message("KvEventBatch")
KvEventSource = _message("KvEventSource")
KvOptions = _message("KvOptions")
KvSessionRef = _message("KvSessionRef")
ListLorasRequest = _message("ListLorasRequest")
ListLorasResponse = _message("ListLorasResponse")
LoadInfo = _message("LoadInfo")
LoadLoraRequest = _message("LoadLoraRequest")
LoadLoraResponse = _message("LoadLoraResponse")
LogProb = _message("LogProb")
LogprobCapabilities = _message("LogprobCapabilities")
LoraAdapter = _message("LoraAdapter")
MediaItem = _message("MediaItem")
ModelInfo = _message("ModelInfo")
OpaqueKeyTuple = _message("OpaqueKeyTuple")
ParallelismInfo = _message("ParallelismInfo")
PrefillReady = _message("PrefillReady")
PromptOutput = _message("PromptOutput")
RankLoadInfo = _message("RankLoadInfo")
ResponseOptions = _message("ResponseOptions")
SamplingParams = _message("SamplingParams")
ServerInfo = _message("ServerInfo")
StopCondition = _message("StopCondition")
StopMatch = _message("StopMatch")
StoppingOptions = _message("StoppingOptions")
SubscribeKvEventsRequest = _message("SubscribeKvEventsRequest")
SubscribeKvEventsResponse = _message("SubscribeKvEventsResponse")
TokenIds = _message("TokenIds")
TokenInfo = _message("TokenInfo")
TokenOutput = _message("TokenOutput")
UnloadLoraRequest = _message("UnloadLoraRequest")
UnloadLoraResponse = _message("UnloadLoraResponse")
Usage = _message("Usage")
