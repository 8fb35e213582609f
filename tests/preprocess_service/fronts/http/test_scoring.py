"""echo, logprobs and prompt_logprobs, against transformers."""

import openai
import pytest
import torch
import transformers

from preprocess_service.fronts.http.dialects.logprobs import Offsets, find_in_text
from tandem.vocabulary import Vocabulary
from tests.support.agents import KEY, RECITE, call, say

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEXT = "the fox é日 runs"


@pytest.fixture(scope="module")
def oracle(agent_model):
    """Gives a text's ids, and the log-probabilities that follow each."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(agent_model)
    model = transformers.AutoModelForCausalLM.from_pretrained(agent_model)

    def score(text):
        ids = tokenizer(text).input_ids
        with torch.no_grad():
            return ids, model(torch.tensor([ids])).logits[0].log_softmax(-1)

    return score


def complete(agent, prompt, **options):
    """The package's own types allow no null among the logprobs, though OpenAI sends one."""
    answer = call(agent, "/v1/completions", {"prompt": prompt, "temperature": 0} | options)
    assert answer.status == 200, answer.data
    return answer.json


@pytest.mark.parametrize("as_ids", [False, True])
@pytest.mark.parametrize("new", [0, 1])
def test_echo_scores_the_prompt(agent, oracle, as_ids, new):
    ids, scores = oracle(TEXT)
    answer = complete(agent, ids if as_ids else TEXT, echo=True, logprobs=2, max_tokens=new)
    [choice] = answer["choices"]
    found = choice["logprobs"]
    assert choice["text"].startswith(TEXT) and answer["usage"]["completion_tokens"] == new
    assert found["token_logprobs"][0] is None and found["top_logprobs"][0] is None
    expected = [scores[at, token].item() for at, token in enumerate(ids[1:])] + [scores[-1].max().item()] * new
    assert found["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
    best = [max(top.values()) for top in found["top_logprobs"][1:]]
    assert best == pytest.approx(scores.max(-1).values.tolist()[: len(best)], abs=1e-4)
    # Two tokens share é, and three share 日.
    assert found["text_offset"][:10] == [0, 3, 6, 7, 8, 8, 9, 9, 9, 10]
    assert found["text_offset"][len(ids) :] == [len(TEXT)] * new


def test_several_prompts_keep_their_own_scores(agent):
    prompts = ["the lazy dog", "the lazy fox", "a"]
    together = complete(agent, prompts, echo=True, logprobs=1, max_tokens=1)["choices"]
    alone = [complete(agent, prompt, echo=True, logprobs=1, max_tokens=1)["choices"][0] for prompt in prompts]
    assert together == [choice | {"index": at} for at, choice in enumerate(alone)]


def test_prompt_logprobs_in_the_form_of_vllm(agent, oracle):
    ids, scores = oracle(TEXT)
    first, *rows = complete(agent, TEXT, prompt_logprobs=1, max_tokens=1)["choices"][0]["prompt_logprobs"]
    assert first is None and len(rows) == len(ids) - 1
    for row, token, expected in zip(rows, ids[1:], scores, strict=False):
        assert row[str(token)]["logprob"] == pytest.approx(expected[token].item(), abs=1e-4)
        assert row[str(expected.argmax().item())]["rank"] == 1
    chat = call(agent, "/v1/chat/completions", {"messages": say("a"), "prompt_logprobs": 0, "max_tokens": 1}).json
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]


def test_logprobs_of_zero_list_the_chosen_token(agent):
    found = agent.openai.completions.create(model=agent.model, prompt="fox", logprobs=0, seed=1).choices[0].logprobs
    assert len(found.tokens) > 1
    assert found.top_logprobs == [dict([pair]) for pair in zip(found.tokens, found.token_logprobs, strict=True)]


@pytest.mark.parametrize("stream", [False, True])
def test_offsets_point_into_the_text(agent, stream):
    # The package's types allow no chunk without a finish reason either.
    api = openai.OpenAI(base_url=agent.url, api_key=KEY)
    answer = api.completions.create(
        model=agent.model, prompt="«é日ab.cd»", logprobs=0, stop=".c", stream=stream, extra_body=RECITE
    )
    choices = [chunk.choices[0] for chunk in (answer if stream else [answer])]
    assert "".join(choice.text for choice in choices) == "é日ab"
    assert [offset for choice in choices for offset in choice.logprobs.text_offset] == [0, 0, 1, 1, 1, 2, 3, 4, 4]


def test_tokens_that_a_tokenizer_adds_take_no_room_in_the_text():
    vocabulary = Vocabulary([b"<s>", b" the", b" fox"], frozenset([0]), strips_leading_space=True, fingerprint="")
    assert list(map(Offsets().add, find_in_text("the fox<s> the", [0, 1, 2, 0, 1], vocabulary))) == [0, 0, 3, 7, 10]


def test_an_answer_past_the_limit_is_refused_before_it_runs(puppet):
    puppet.engine.script = None
    refusal = call(puppet, "/v1/completions", {"prompt": "a" * 10_000, "echo": True, "n": 128})
    assert refusal.status == 400 and "stream it" in refusal.json["error"]["message"]
