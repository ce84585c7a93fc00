"""Translates a JSON Schema into Lark: `document` -> `shapes` -> `rules`.

llguidance reads schemas too, but it writes an object's keys in one order only, so a model that
begins with a later key loses the earlier ones. Objects, arrays and numbers are translated
here, and llguidance gets the strings.
"""
