"""A tool loop of the OpenAI Agents SDK, whole and streamed. Takes the base URL, the model, and chat or responses."""

import asyncio
import json
import sys

import agents
from openai import AsyncOpenAI
from pydantic import BaseModel

url, name, api = sys.argv[1:]
QUESTION = '«<think>Ask.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>»'


class Report(BaseModel):
    summary: str


@agents.function_tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f'«{{"summary": "Mild in {city}."}}»'


async def main():
    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel
    agent = agents.Agent(
        name="Forecaster",
        instructions="Use the tool.",
        model=kind(name, AsyncOpenAI(base_url=url, api_key="unused")),
        model_settings=agents.ModelSettings(extra_body={"logits_processors": ["recite"]}),
        tools=[weather],
        output_type=Report,
    )
    whole = await agents.Runner.run(agent, QUESTION)
    streamed = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in streamed.stream_events():
        pass
    runs = [[run.final_output.summary, *(item.type for item in run.new_items)] for run in (whole, streamed)]
    print(json.dumps(runs))


asyncio.run(main())
