"""A tool loop and a structured answer in LangChain. Takes the base URL, the model, and chat or responses."""

import json
import operator
import sys
from functools import reduce

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

url, name, api = sys.argv[1:]
QUESTION = '«<think>Ask.</think><tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>»'


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return f"«Mild in {city}.»"


class Place(BaseModel):
    city: str


model = ChatOpenAI(
    base_url=url,
    model=name,
    api_key="unused",
    use_responses_api=api == "responses",
    extra_body={"logits_processors": ["recite"]},
)
bound, question = model.bind_tools([weather]), HumanMessage(QUESTION)
answers = []
for asked in (bound.invoke([question]), reduce(operator.add, bound.stream([question]))):
    [call] = asked.tool_calls
    answers.append(bound.invoke([question, asked, weather.invoke(call)]).text)
place = model.with_structured_output(Place).invoke('«{"city": "Oslo"}»')
print(json.dumps({"answers": answers, "city": place.city}))
