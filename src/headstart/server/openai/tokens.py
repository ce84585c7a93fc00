"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from fastapi import APIRouter
from pydantic import StrictInt

from headstart.server.openai.bodies import Body, PromptBody
from headstart.server.openai.choices import Json
from headstart.server.served import Served


class TokenizeBody(PromptBody):
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: list[StrictInt]


def create_router(served: Served) -> APIRouter:
    router, prompts = APIRouter(), served.runner.prompts

    # These two are not coroutines, so that they run off the event loop.
    @router.post("/tokenize")
    def tokenize(body: TokenizeBody) -> Json:
        served.check_name(body.model)
        tokens = prompts.encode(body.source(), add_special_tokens=body.add_special_tokens)
        return {"count": len(tokens), "max_model_len": prompts.context, "tokens": tokens}

    @router.post("/detokenize")
    def detokenize(body: DetokenizeBody) -> Json:
        served.check_name(body.model)
        return {"prompt": prompts.decode(body.tokens)}

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return {**prompts.tokenizer.named_tokens, "chat_template": prompts.template.source}

    return router
