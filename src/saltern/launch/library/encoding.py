"""The part of `LLM` that asks an encoder for vectors and scores."""

from dataclasses import replace
from typing import Literal

import numpy as np
import numpy.typing as npt

from saltern.contracts.encoding import EncodeRequest
from saltern.contracts.tenancy import Tenant
from saltern.frontends.encoding import Inputs, Rows, Texts
from saltern.frontends.served import check_priority
from saltern.launch.library.arguments import as_tenant, new_id
from saltern.launch.library.blocking import run_blocking
from saltern.launch.library.life import Life
from saltern.text.encoder_inputs import Cut


class Encoding(Life):
    def encode(
        self,
        texts: Inputs,
        *,
        dimensions: int | None = None,
        add_special_tokens: bool = True,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] = "right",
        use_activation: bool | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> npt.NDArray[np.float32]:
        """A row for each text or list of token ids: its embedding, or a score for each label."""
        self._check_open()
        request = self.served.require_encoder().prepare(
            texts,
            Cut(tokens=truncate_prompt_tokens, side=truncation_side),
            request_id=new_id(),
            param="texts",
            add_special_tokens=add_special_tokens,
            dimensions=dimensions,
            activation=use_activation,
        )
        rows = self._encode(request, tenant, priority)
        return np.frombuffer(rows.data, np.float32).reshape(-1, rows.width)

    def score(
        self,
        queries: Texts,
        documents: Texts,
        *,
        truncate_prompt_tokens: int | None = None,
        truncation_side: Literal["left", "right"] = "right",
        use_activation: bool | None = None,
        tenant: Tenant | str | None = None,
        priority: int = 0,
    ) -> npt.NDArray[np.float32]:
        """Score each document against one query, or its own. Several labels give each a row."""
        self._check_open()
        scoring = self.served.require_encoder().prepare_scores(
            queries,
            documents,
            Cut(tokens=truncate_prompt_tokens, side=truncation_side),
            request_id=new_id(),
            params=("queries", "documents"),
            activation=use_activation,
        )
        rows = self._encode(scoring.request, tenant, priority)
        scores = np.array(scoring.scores(rows), np.float32)
        return scores[:, 0] if scores.shape[1] == 1 else scores

    def _encode(self, request: EncodeRequest, tenant: Tenant | str | None, priority: int) -> Rows:
        check_priority(priority)
        request = replace(request, tenant=as_tenant(tenant), priority=priority, admitted=True)
        return run_blocking(self.served.require_encoder().run(request))
