"""The three calls about LoRA adapters, and the choice of one in Generate."""

from dataclasses import dataclass

from saltern.contracts.adapters import Listed
from saltern.contracts.errors import InvalidRequest
from saltern.contracts.openengine import schema
from saltern.frontends.adapters import Adapters
from saltern.frontends.grpc.call import Call
from saltern.frontends.grpc.errors import check_model
from saltern.frontends.served import ServedModel
from saltern.frontends.wording import respelled

_SPELLINGS = {
    "lora_id": "adapter.lora_id",
    "lora_name": "adapter.lora_name",
    "lora_path": "adapter.source_path",
}


@dataclass(frozen=True, slots=True)
class Loras:
    adapters: Adapters

    async def list(self, call: Call) -> None:
        await call.read(schema.ListLorasRequest)
        self.adapters.require()
        await call.reply(schema.ListLorasResponse(adapters=map(_message, self.adapters.listing)))

    async def load(self, call: Call) -> None:
        asked = (await call.read(schema.LoadLoraRequest)).adapter
        try:
            listed, already = await self.adapters.load_as(
                asked.lora_name, asked.source_path, asked.lora_id
            )
        except InvalidRequest as error:
            if type(error) is not InvalidRequest:  # its class decides the status
                raise
            raise respelled(error, _SPELLINGS) from None
        await call.reply(schema.LoadLoraResponse(adapter=_message(listed), already_loaded=already))

    async def unload(self, call: Call) -> None:
        name = (await call.read(schema.UnloadLoraRequest)).lora_name
        if not name:
            self.adapters.require()
            raise InvalidRequest("lora_name is required", param="lora_name")
        listed = await self.adapters.unload(name)
        await call.reply(schema.UnloadLoraResponse(adapter=_message(listed)))


def chosen_adapter(message: schema.Message, model: ServedModel) -> str | None:
    """The name in a GenerateRequest's `lora_name`, or in its `model`, as over HTTP."""
    name: str = message.lora_name
    if Adapters(model).named(message.model) is None:
        check_model(message.model, model.name)
        return name or None
    if name not in ("", message.model):
        raise InvalidRequest("model and lora_name name different adapters", param="lora_name")
    return str(message.model)


def _message(listed: Listed) -> schema.Message:
    adapter = listed.adapter
    return schema.LoraAdapter(lora_id=adapter.id, lora_name=adapter.name, source_path=listed.path)
