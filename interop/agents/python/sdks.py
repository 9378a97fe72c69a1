"""Each SDK runs one turn on an executable, and tells what its user would have seen."""

from pathlib import Path

from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKError, ResultMessage, query
from openai_codex import AsyncCodex, CodexConfig

# Has "answer", or the text of a failure under the way it came: "yielded" or "raised".
Seen = dict[str, str | None]


async def claude(path: Path, prompt: str) -> Seen:
    seen: Seen = {}
    try:
        async for message in query(prompt=prompt, options=ClaudeAgentOptions(cli_path=path)):
            if not isinstance(message, ResultMessage):
                continue
            if message.is_error:
                seen["yielded"] = "".join(message.errors or [])
            else:
                seen["answer"] = message.result
    except ClaudeSDKError as error:
        seen["raised"] = str(error)
    return seen


async def codex(path: Path, prompt: str) -> Seen:
    async with AsyncCodex(CodexConfig(codex_bin=str(path))) as client:
        thread = await client.thread_start()
        try:
            return {"answer": (await thread.run(prompt)).final_response}
        except RuntimeError as error:
            return {"raised": str(error)}
