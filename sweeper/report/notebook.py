"""A run as a notebook shows it."""

import base64
from functools import partial

from jinja2 import Template
from matplotlib.figure import Figure

from sweeper.report.figures import curve_of
from sweeper.report.names import model_of
from sweeper.report.style import render
from sweeper.report.wording import example_table, explain_marks, untried_in_words
from sweeper.results.run import RunResults, witnesses_of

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
    figure = curve_of(run)
    # A notebook draws a figure by itself only once pyplot has been used.
    vars(figure)["_repr_png_"] = partial(render, figure, "png")
    return figure


def format_html(run: RunResults) -> str:
    status, examples = run.status(), example_table(run, witnesses_of(run))
    png = render(curve_of(run), "png") if status["curve"] else b""
    return _HTML.render(
        status,
        model=model_of(run),
        note=untried_in_words(status["untried"]) if status["untried"] else "",
        png=base64.b64encode(png).decode(),
        examples=examples,
        marks=explain_marks(examples),
    )
