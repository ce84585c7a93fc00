"""/tokenize, /detokenize and /tokenizer_info, as vLLM has them. llama.cpp's bodies work too."""

from fastapi import APIRouter, Request
from pydantic import StrictInt

from headstart.errors import RequestError
from headstart.server.protocols.openai.bodies import Body, PromptBody
from headstart.server.protocols.openai.choices import Json
from headstart.server.protocols.openai.models import find_model
from headstart.validation import Items

router = APIRouter()


class TokenizeBody(PromptBody):
    irrelevant = PromptBody.irrelevant | {"cache_salt"}

    add_special_tokens: bool | None = None
    content: str | None = None  # llama.cpp's prompt, which gets no start token unless asked
    with_pieces: bool | None = None


class DetokenizeBody(Body):
    irrelevant = TokenizeBody.irrelevant

    tokens: Items[StrictInt]
    skip_special_tokens: bool | None = None


# These two are not coroutines, so that they run off the event loop.
@router.post("/tokenize")
def tokenize(request: Request, body: TokenizeBody) -> Json:
    renderer = find_model(request, body.model).client.renderer
    if body.content is None:
        tokens = renderer.encode(body.source(), add_special_tokens=body.add_special_tokens)
    elif body.prompt is None and body.messages is None:
        tokens = renderer.encode(body.content, add_special_tokens=bool(body.add_special_tokens))
    else:
        raise RequestError("Give one of prompt, messages and content.", "content")
    spell = renderer.tokenizer.spell
    listed = [_with_piece(each, spell(each)) for each in tokens] if body.with_pieces else tokens
    return {"count": len(tokens), "max_model_len": renderer.context, "tokens": listed}


@router.post("/detokenize")
def detokenize(request: Request, body: DetokenizeBody) -> Json:
    renderer = find_model(request, body.model).client.renderer
    tokens = renderer.token_ids(body.tokens, "tokens")
    if body.skip_special_tokens:
        tokens = [token for token in tokens if not renderer.tokenizer.is_special(token)]
    return {"prompt": renderer.decode(tokens)}


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Json:
    renderer = find_model(request, request.query_params.get("model")).client.renderer
    return {**renderer.tokenizer.named_tokens, "chat_template": renderer.template.source}


def _with_piece(token: int, spelling: bytes) -> Json:
    try:
        return {"id": token, "piece": spelling.decode()}
    except UnicodeDecodeError:  # part of a character
        return {"id": token, "piece": list(spelling)}
