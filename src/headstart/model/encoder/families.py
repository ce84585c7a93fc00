"""The families of encoders, as data, and their config.json."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from headstart.checkpoint import files
from headstart.checkpoint.files import Files

ActivationName = Literal[
    "gelu", "gelu_python", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "relu", "silu", "swish"
]


@dataclass(frozen=True, kw_only=True)
class EncoderFamily:
    """All that sets one encoder's architecture apart from the others."""

    base_prefix: str  # a regex, stripped from tensors' names where present
    qkv: tuple[str, str, str]
    attention_out: str
    attention_norm: str
    classifier: tuple[str, str]  # the dense layer before a tanh, and the one after it
    tokenizer_class: str  # transformers' class, if the checkpoint names none
    has_token_types: bool = True
    relative_bias: bool = False  # every layer adds a term for the distance from query to key
    # Positions start after the padding token's id, and that token has no position of its own.
    positions_follow_padding: bool = False


BERT = EncoderFamily(
    base_prefix=r"bert\.",
    qkv=("attention.self.query", "attention.self.key", "attention.self.value"),
    attention_out="attention.output.dense",
    attention_norm="attention.output.LayerNorm",
    classifier=("pooler.dense", "classifier"),
    tokenizer_class="BertTokenizer",
)

ROBERTA = replace(
    BERT,
    base_prefix=r"roberta\.",
    classifier=("classifier.dense", "classifier.out_proj"),
    tokenizer_class="RobertaTokenizer",
    positions_follow_padding=True,
)

MPNET = replace(
    ROBERTA,
    base_prefix=r"mpnet\.",
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    attention_out="attention.attn.o",
    attention_norm="attention.LayerNorm",
    tokenizer_class="MPNetTokenizer",
    has_token_types=False,
    relative_bias=True,
)

ENCODER_FAMILIES = {  # by model_type
    "bert": BERT,
    "roberta": ROBERTA,
    "xlm-roberta": replace(ROBERTA, tokenizer_class="XLMRobertaTokenizer"),
    "mpnet": MPNET,
}


class EncoderConfig(BaseModel, allow_inf_nan=False):
    """config.json, with transformers' defaults, which these families share."""

    architectures: list[str] = []
    vocab_size: PositiveInt
    hidden_size: PositiveInt = 768
    num_hidden_layers: PositiveInt = 12
    num_attention_heads: PositiveInt = 12
    intermediate_size: PositiveInt = 3072
    hidden_act: ActivationName = "gelu"
    max_position_embeddings: PositiveInt = 512
    type_vocab_size: PositiveInt = 2
    layer_norm_eps: PositiveFloat = 1e-12
    pad_token_id: NonNegativeInt = 1
    id2label: dict[str, object] = {}
    # Other values of these would change the model.
    relative_attention_num_buckets: Literal[32] = 32
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    add_cross_attention: Literal[False] = False
    quantization_config: None = None

    @property
    def classifies(self) -> bool:
        return any(name.endswith("ForSequenceClassification") for name in self.architectures)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads has to divide hidden_size")
        return self


def encoder_family(found: Files) -> EncoderFamily | None:
    return ENCODER_FAMILIES.get(str(found.json(files.CONFIG).get("model_type")))
