"""Text can't become markup in this HTML, since only `tag` makes what isn't escaped."""

import html
from collections.abc import Iterable

from kerf.utils.text import printable


class Markup(str):
    pass


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Return an element. An attribute's underscores become hyphens, and `class_` is `class`."""
    pairs = "".join(
        f' {key.strip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    closing = "" if name in ("img", "meta") else f"{_content(children)}</{name}>"
    return Markup(f"<{name}{pairs}>{closing}")


def _content(children: Iterable[object]) -> str:
    parts = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(str(child))
        elif isinstance(child, Iterable) and not isinstance(child, str):
            parts.append(_content(child))
        elif child is not None:
            parts.append(html.escape(printable(str(child))))
    return "".join(parts)
