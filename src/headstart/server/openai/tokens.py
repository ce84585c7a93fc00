"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them."""

from fastapi import APIRouter, Request
from pydantic import StrictInt

from headstart.server.openai.bodies import Body, PromptBody
from headstart.server.openai.choices import Json
from headstart.server.openai.models import chosen
from headstart.validation import Items

router = APIRouter()


class TokenizeBody(PromptBody):
    add_special_tokens: bool | None = None


class DetokenizeBody(Body):
    tokens: Items[StrictInt]


# These two are not coroutines, so that they run off the event loop.
@router.post("/tokenize")
def tokenize(request: Request, body: TokenizeBody) -> Json:
    prompts = chosen(request, body.model).runner.prompts
    tokens = prompts.encode(body.source(), add_special_tokens=body.add_special_tokens)
    return {"count": len(tokens), "max_model_len": prompts.context, "tokens": tokens}


@router.post("/detokenize")
def detokenize(request: Request, body: DetokenizeBody) -> Json:
    prompts = chosen(request, body.model).runner.prompts
    return {"prompt": prompts.decode(body.tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Json:
    prompts = chosen(request, request.query_params.get("model")).runner.prompts
    return {**prompts.tokenizer.named_tokens, "chat_template": prompts.template.source}
