"""Translates llama.cpp's grammars (GBNF) into Lark: `parser` -> `nodes` -> `terminals` -> `rules`.

llguidance has a converter of its own, but it changes what a grammar matches: see `terminals`.
"""
