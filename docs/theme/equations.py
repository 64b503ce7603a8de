"""Turns `math` fences into MathML when the site is built, so that it needs no script or network."""

import re

from latex2mathml.converter import convert


def on_page_markdown(markdown, **_):
    def as_mathml(fence):
        # GitHub wants `aligned`, which the converter knows as `align*`.
        latex = fence[1].replace("{aligned}", "{align*}")
        latex = latex.replace("'", "\N{PRIME}")  # as a superscript, it would be too small to see
        return f'<div class="equations">{convert(latex, display="block")}</div>'

    return re.sub(r"^```math\n(.*?)^```", as_mathml, markdown, flags=re.DOTALL | re.MULTILINE)
