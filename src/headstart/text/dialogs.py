"""Llama's dialog formats, for checkpoints that come without a chat template."""

from headstart.text.tokenizer import Tokenizer

# Each turn is tokenized as a text of its own, which is how the model was trained.
LLAMA_2 = r"""
{%- set turns = messages[1:] if messages[0].role == 'system' else messages %}
{%- if not turns or (add_generation_prompt and turns[-1].role != 'user') %}
    {{- raise_exception('The last message must be from the user.') }}
{%- endif %}
{%- for message in turns %}
    {%- if message.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('After any system message, roles must go user, assistant, user.') }}
    {%- elif message.role == 'assistant' %}
        {{- ' ' + message.content | trim + ' ' + eos_token }}
    {%- else %}
        {%- set system = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n'
            if loop.first and messages[0].role == 'system' else '' %}
        {{- bos_token + '[INST] ' + (system + message.content) | trim + ' [/INST]' }}
    {%- endif %}
{%- endfor %}"""

LLAMA_3 = r"""
{{- bos_token }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message.role + '<|end_header_id|>\n\n' }}
    {{- message.content | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|start_header_id|>assistant<|end_header_id|>\n\n' }}
{%- endif %}"""


def for_tokenizer(tokenizer: Tokenizer) -> str | None:
    """The template that suits the tokenizer's special tokens, or None if it lacks them."""
    if not {"bos_token", "eos_token"} <= tokenizer.named_tokens.keys():
        return None
    return LLAMA_3 if tokenizer.has_token("<|start_header_id|>") else LLAMA_2
