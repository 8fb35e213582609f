"""Sends a load test's requests to Tandem over gRPC."""

import time
from typing import Any

from tandem_client.async_client import AsyncClient
from tandem_client.errors import TandemError
from tandem_client.loadtest.plan import MODES, Plan
from tandem_client.loadtest.results import Sample


class GrpcTarget:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._client = AsyncClient(plan.target, timeout=plan.timeout, model=plan.model, **plan.security)

    async def find_model(self) -> str:
        try:
            return (await self._client.info()).model
        except TandemError as error:
            raise ConnectionError(f"Cannot use {self._plan.target}: {error}") from error

    async def send(self, prompt: str, sample: Sample) -> None:
        plan = self._plan
        options: Any = MODES[sample.mode] | {"max_new_tokens": plan.max_new_tokens}
        if plan.ignore_eos:
            options["eos_token_id"] = []
        source: Any = [{"role": "user", "content": prompt}] if plan.chat else prompt
        try:
            async with self._client.stream(source, **options) as chunks:
                async for chunk in chunks:
                    if chunk.token_ids:
                        sample.arrivals.append(time.perf_counter())
                    usage = chunk.usage
                    sample.prompt_tokens, sample.cached_tokens = usage.prompt_tokens, usage.cached_tokens
                    sample.output_tokens = usage.generated_tokens
        except TandemError as error:
            sample.status, sample.message = error.code.name, error.message

    async def close(self) -> None:
        await self._client.close()
