"""Constrained decoding with llguidance: JSON Schemas, regexes, choices, grammars and tool calls.

A request's `spec` goes to the `compiler`. That has a `worker` process translate it into Lark
(`grammars`), and compiles the result (`matching`). Each output then gets its own `constraint`.
"""
