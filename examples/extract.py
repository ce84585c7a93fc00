"""Extract JSON into a pydantic model. The answer cannot be anything but a valid Order."""

from typing import Literal

from pydantic import BaseModel, Field

import headstart


class Order(BaseModel):
    item: str = Field(max_length=40)
    quantity: int = Field(ge=1, le=999)
    colour: Literal["red", "green", "blue"]


# The constraint limits what the model can say. Only the prompt tells it what is wanted.
prompt = """\
Text: I would like 3 red chairs.
JSON: {"item": "chairs", "quantity": 3, "colour": "red"}

Text: Please send us 12 blue lamps.
JSON:
"""

with headstart.LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    print(repr(llm.parse(prompt, Order, temperature=0)))
