"""The adapter against a real llama-server. Set M4TRIX_GGUF to a model's file, such as make_gguf.py writes."""

import os
import socket
import subprocess
import time
from contextlib import suppress
from functools import partial
from urllib.request import urlopen

import pytest

from m4trix_trio import File, RunFailedError
from m4trix_trio.assistant import Answer, AnthropicModel, OpenAIModel, Prompt, Token, assistant_network

from .typed import Refund, Reply, generated

pytestmark = [
    pytest.mark.skipif("M4TRIX_GGUF" not in os.environ, reason="M4TRIX_GGUF names no model for llama-server"),
    pytest.mark.filterwarnings("ignore:Async generator 'httpcore:ResourceWarning"),
]
OPTIONS = {"max_tokens": 60, "seed": 1, "temperature": 0}


@pytest.fixture(scope="module")
def url():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = ["llama-server", "-m", os.environ["M4TRIX_GGUF"], "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen([*command, "-c", "2048", "-t", "1"], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.2)
            assert server.returncode is None, "llama-server did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


@pytest.mark.parametrize(
    ("adapter", "path"), [(OpenAIModel, "/v1"), (partial(OpenAIModel, api="responses"), "/v1"), (AnthropicModel, "")]
)
async def test_text_comes_in_pieces_and_is_counted(url, adapter, path):
    async with adapter("local", base_url=url + path, options={"max_tokens": 20}) as model:
        async with assistant_network(model).run() as plane:
            async with plane.stream(Prompt("What is the capital of France?"), channel="client") as events:
                seen = [each.payload async for each in events]
    tokens, outcome = [each.text for each in seen if isinstance(each, Token)], events.run.outcome
    assert (len(tokens) > 1, "".join(tokens)) == (True, outcome.result(Answer).text)
    assert outcome.usage.output_tokens >= len(tokens)


@pytest.mark.parametrize("output", [Refund, Refund | Reply])
async def test_typed_output_comes_by_the_schema(url, output):
    async with OpenAIModel("local", base_url=f"{url}/v1", options=OPTIONS) as model:
        assert isinstance(await generated(model, output), output)


async def test_a_prompt_beyond_the_context_window_says_what_to_lower(url):
    async with OpenAIModel("local", base_url=f"{url}/v1", options=OPTIONS) as model:
        with pytest.raises(RunFailedError, match="Lower token_budget"):
            await generated(model, str, prompt="one two three " * 2000)


async def test_an_image_for_a_model_that_cannot_see_says_what_to_check(url):
    async with OpenAIModel("local", base_url=f"{url}/v1", options=OPTIONS) as model:
        with pytest.raises(RunFailedError, match="types of the files"):
            async with assistant_network(model).run() as plane:
                await plane.execute(Prompt("What is this?", (File(b"a photo", "image/png"),)))
