"""Text as TensorBoard needs it."""

import textwrap


def code_block(text: str) -> str:
    """TensorBoard reads any other text as Markdown."""
    return textwrap.indent(encodable(text), "    ", lambda line: True)


def encodable(text: str) -> str:
    """A path from another locale can hold bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
