"""`LLM.resource_governor`: the cache's control routes, as calls that block."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from saltern.contracts.tenancy import Namespace, Tenant
from saltern.frontends.adapters import Adapters
from saltern.frontends.cache_control import CacheControl, Conversation
from saltern.frontends.served import ServedModel
from saltern.launch.library.blocking import run_blocking


class ResourceGovernor:
    """Drops cached blocks, from every tier, and returns how many. Running requests go on."""

    def __init__(self, served: ServedModel) -> None:
        self._served = served
        self._control = CacheControl(served)

    def truncate(
        self,
        messages: Conversation,
        messages_to_retain: Conversation = (),
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        enable_thinking: bool | None = None,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        allow_special_tokens: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> int:
        """Drop the blocks of `messages` that lie beyond `messages_to_retain`."""
        render = partial(
            self._served.chat_prompt,
            tools=tools,
            tool_choice=tool_choice,
            enable_thinking=enable_thinking,
            reasoning_effort=reasoning_effort,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            allow_special_tokens=allow_special_tokens,
            chat_template_kwargs=chat_template_kwargs,
        )
        namespace = _namespace(tenant, cache_salt)
        chosen = Adapters(self._served).chosen(adapter, "adapter")
        plan = self._control.plan_messages(
            namespace, messages, messages_to_retain, render, adapter=chosen
        )
        return run_blocking(self._control.truncate(plan))

    def truncate_tokens(
        self,
        prefixes: Sequence[Sequence[int]],
        num_tokens_to_keep: Sequence[int],
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        tenant: Tenant | str | None = None,
    ) -> int:
        """Drop the blocks of each prefix that lie beyond its number of tokens to keep."""
        namespace = _namespace(tenant, cache_salt)
        chosen = Adapters(self._served).chosen(adapter, "adapter")
        plan = self._control.plan_tokens(namespace, prefixes, num_tokens_to_keep, adapter=chosen)
        return run_blocking(self._control.truncate(plan))

    def evict(self, *, cache_salt: str | None = None, tenant: Tenant | str | None = None) -> int:
        """Drop one namespace. A tenant's other salts stay."""
        return run_blocking(self._control.evict(_namespace(tenant, cache_salt)))

    def reset(self) -> int:
        """Drop everything."""
        return run_blocking(self._control.reset())

    def usage(self) -> list[dict[str, Any]]:
        """Each namespace's `tenant`, `cache_salt` and `blocks`, the largest first."""
        return run_blocking(self._control.usage())


def _namespace(tenant: Tenant | str | None, cache_salt: str | None) -> Namespace:
    name = tenant.name if isinstance(tenant, Tenant) else tenant
    return Namespace(tenant=name, cache_salt=cache_salt)
