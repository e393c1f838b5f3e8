"""A run as a notebook shows it."""

import base64
from functools import partial

from jinja2 import Template
from matplotlib.figure import Figure

from sweeper.report.figures import draw_curve
from sweeper.report.names import name_model_of
from sweeper.report.style import render
from sweeper.report.wording.curves import format_untried
from sweeper.report.wording.prompts import explain_marks, tabulate_examples
from sweeper.results.run import RunResults, read_witness_rows

_HTML: Template = Template(
    """<div class="tex2jax_ignore mathjax_ignore">
<p><b>{{ model }}</b>: {{ reached }} of {{ pairs }} pairs reached
{%- if pending %}, {{ pending }} pending{% endif %}{% if failed %}, {{ failed }} failed{% endif %}.
A pair counts as reached when {{ goal }}. {{ note }}</p>
{% if png %}<img width="480" alt="The share of pairs not reached, against prompt length"
 src="data:image/png;base64,{{ png }}">{% endif %}
<table>{% for row in examples %}{% set cell = "th" if loop.first else "td" %}
<tr>{% for text in row %}<{{ cell }}>{{ text }}</{{ cell }}>{% endfor %}</tr>{% endfor %}
</table>{% for line in marks %}<p>{{ line }}</p>{% endfor %}</div>""",
    autoescape=True,
)


def draw_for_notebook(run: RunResults) -> Figure:
    return show_in_notebook(draw_curve(run))


def show_in_notebook(figure: Figure) -> Figure:
    # A notebook draws a figure by itself only once pyplot has been used.
    vars(figure)["_repr_png_"] = partial(render, figure, "png")
    return figure


def format_html(run: RunResults) -> str:
    status, examples = run.status(), tabulate_examples(run, read_witness_rows(run))
    png = render(draw_curve(run), "png") if status["curve"] else b""
    return _HTML.render(
        status,
        model=name_model_of(run),
        note=format_untried(status["untried"]) if status["untried"] else "",
        png=base64.b64encode(png).decode(),
        examples=examples,
        marks=explain_marks(examples),
    )
