"""Sends a load test's requests to any server with OpenAI's API."""

import json
import ssl
import time
from typing import Any

import aiohttp

from tandem_client.connection import read_access
from tandem_client.loadtest.plan import MODES, Plan
from tandem_client.loadtest.results import Sample

_MESSAGE_LENGTH = 300
_UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)


class OpenAITarget:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._model = plan, plan.model
        base = plan.target.rstrip("/")
        self._base = base if "/" in base.partition("://")[2] else f"{base}/v1"
        access = read_access(plan.security)
        if access.credentials and not base.startswith("https:"):
            raise ValueError(f"target must begin with https:// to use the tls options; got {plan.target}")
        tls = ssl.create_default_context(cafile=plan.security.get("tls_ca"))
        if certificate := plan.security.get("tls_cert"):
            tls.load_cert_chain(certificate, plan.security.get("tls_key"))
        self._session = aiohttp.ClientSession(
            # A cap on connections would queue requests here, and lighten the load.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls),
            headers=dict(access.metadata),
            timeout=aiohttp.ClientTimeout(total=plan.timeout),
        )

    async def find_model(self) -> str:
        try:
            async with self._session.get(f"{self._base}/models", raise_for_status=True) as response:
                first = (await response.json(content_type=None))["data"][0]
                self._model = self._model or str(first["id"])
                is_tandem = first.get("owned_by") == "tandem"
        except (aiohttp.ClientError, TimeoutError, *_UNREADABLE) as error:
            if not self._model or isinstance(error, aiohttp.ClientConnectionError):
                raise ConnectionError(f"Cannot list the models at {self._base}/models: {error}") from error
            is_tandem = False
        # Other servers ignore fields that they do not know, and would be credited with work they never did.
        if not is_tandem and (foreign := self._plan.mix.keys() - {"greedy", "sample"}):
            raise ValueError(f"mix: {min(foreign)} needs a Tandem server; OpenAI's API has greedy and sample")
        return self._model

    async def send(self, prompt: str, sample: Sample) -> None:
        path = "chat/completions" if self._plan.chat else "completions"
        try:
            async with self._session.post(f"{self._base}/{path}", json=self._body(prompt, sample.mode)) as response:
                if response.status == 200:
                    await _read_events(response, sample)
                else:
                    sample.status, sample.message = f"HTTP_{response.status}", await response.text(errors="replace")
        except TimeoutError:
            sample.status, sample.message = "DEADLINE_EXCEEDED", f"No end after {self._plan.timeout} s"
        except aiohttp.ClientError as error:
            sample.status, sample.message = "UNAVAILABLE", str(error)
        except _UNREADABLE as error:
            sample.status, sample.message = "BAD_RESPONSE", str(error)
        sample.message = sample.message[:_MESSAGE_LENGTH]

    async def close(self) -> None:
        await self._session.close()

    def _body(self, prompt: str, mode: str) -> dict[str, Any]:
        plan = self._plan
        body = {"temperature": 0} | MODES[mode] | {"model": self._model, "max_tokens": plan.max_new_tokens}
        del body["do_sample"]
        if body["num_beams"] == 1:
            del body["num_beams"]
        body |= {"messages": [{"role": "user", "content": prompt}]} if plan.chat else {"prompt": prompt}
        body |= {"ignore_eos": True} if plan.ignore_eos else {}
        return body | {"stream": True, "stream_options": {"include_usage": True}}


async def _read_events(response: aiohttp.ClientResponse, sample: Sample) -> None:
    usage, finished = None, False
    async for line in response.content:
        data = line.removeprefix(b"data:").strip()
        if not line.startswith(b"data:") or data == b"[DONE]":
            continue
        event = json.loads(data)
        if event.get("error"):
            sample.status, sample.message = "STREAM_ERROR", json.dumps(event["error"])
            return
        for choice in event.get("choices") or []:
            delta = choice.get("delta") or {}
            if choice.get("text") or delta.get("content") or delta.get("reasoning_content"):
                sample.arrivals.append(time.perf_counter())
            finished = finished or bool(choice.get("finish_reason"))
        usage = event.get("usage") or usage
    if not finished or not usage:
        raise ValueError("The stream gave no usage, so its tokens are unknown" if finished else "The stream was cut")
    sample.prompt_tokens, sample.output_tokens = int(usage["prompt_tokens"]), int(usage["completion_tokens"])
    sample.cached_tokens = int((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0)
