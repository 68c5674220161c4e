"""The calls that describe a server and its load."""

import time
from dataclasses import dataclass, replace

from saltern.contracts.adapters import stamp
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.openengine import extension, schema
from saltern.frontends import discovery
from saltern.frontends.grpc.call import Call
from saltern.frontends.grpc.errors import check_model
from saltern.frontends.served import ServedModel


@dataclass(frozen=True, slots=True, kw_only=True)
class Control:
    model: ServedModel
    model_id: str
    instance_id: str
    endpoint: str  # this server's own, as tcp://HOST:PORT

    async def server_info(self, call: Call) -> None:
        await call.read(schema.GetServerInfoRequest)
        message = schema.ServerInfo(
            **discovery.server_facts(self.model),
            instance_id=self.instance_id,
            schema_revision=schema.REVISION,
            minimum_client_revision=schema.REVISION,
            schema_release=schema.RELEASE,
        )
        fingerprint = self.model.monitor.standing.fingerprint
        extension.write_info(message, replace(self.model.info, fingerprint=fingerprint))
        extension.write_adapters(message, self.model.monitor.standing.adapters)
        message.extra["system_fingerprint"] = fingerprint
        await call.reply(message)

    async def model_info(self, call: Call) -> None:
        name = (await call.read(schema.GetModelInfoRequest)).model
        if not name:
            raise InvalidRequest(f"model is required; this server has {self.model.name!r}")
        check_model(name, self.model.name)
        await call.reply(schema.ModelInfo(**discovery.model_facts(self.model, self.model_id)))

    async def load(self, call: Call) -> None:
        per_rank = (await call.read(schema.GetLoadRequest)).include_per_rank
        load = await self.model.engine.load()
        counts = {
            "running_requests": load.running_requests,
            "queued_requests": load.queued_requests,
            "used_kv_blocks": load.used_kv_blocks,
            "total_kv_blocks": load.total_kv_blocks,
        }
        message = schema.LoadInfo(
            instance_id=self.instance_id,
            timestamp_unix_nanos=time.time_ns(),
            active_kv_sessions=load.kv_sessions,
            ranks=[{"data_parallel_rank": 0, **counts}] if per_rank else [],
            **counts,
        )
        message.attributes[extension.CACHED_BLOCKS] = load.cached_kv_blocks
        if adapters := self.model.monitor.standing.adapters:
            message.attributes[extension.ADAPTERS] = stamp(adapters)
        await call.reply(message)

    async def event_sources(self, call: Call) -> None:
        ranks = (await call.read(schema.GetKvEventSourcesRequest)).data_parallel_ranks
        sources = discovery.event_sources(self.model.info, self.endpoint)
        wanted = not ranks or 0 in ranks
        await call.reply(schema.GetKvEventSourcesResponse(sources=sources if wanted else []))
