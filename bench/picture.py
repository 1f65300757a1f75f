"""Prints, as SVG, what `nebulasd generate --explain` shows of one real, greedy answer."""

import argparse
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from html import escape

from nebulasd import LLM, SamplingParams
from nebulasd.runtime.setup.flags import add_flags, from_args
from nebulasd.runtime.setup.options import Options
from nebulasd.terminal.display import FROM_TARGET, LEGEND, Display, Span, printable
from nebulasd.terminal.summary import acceptance

COLUMNS, CELL, LINE, MARGIN = 100, 8.4, 20, 16  # characters; then pixels
NOTE = "note"
FILLS = {
    "draft": "#7ee787",
    "lookup": "#79c0ff",
    "grammar": "#d2a8ff",
    FROM_TARGET: "#f0f6fc",
    NOTE: "#9198a1",
}


def placed(spans: Iterable[Span]) -> Iterator[tuple[int, int, Span]]:
    """Wrap the spans, and yield each word with its line and column."""
    line = column = 0
    for span in spans:
        text = printable(span.text if span.accepted else span.text.replace("\n", "\\n"))
        for word in re.findall(r"\n| *[^ \n]+| +", text):
            if word == "\n" or column + len(word) > COLUMNS:
                line, column = line + 1, 0
            if word != "\n":
                yield line, column, span._replace(text=word)
                column += len(word)


def svg(spans: Iterable[Span]) -> str:
    words = list(placed(spans))
    width, height = round(COLUMNS * CELL + 2 * MARGIN), (words[-1][0] + 1) * LINE + 2 * MARGIN
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
        'font-family="DejaVu Sans Mono,Menlo,Consolas,monospace" font-size="14" xml:space="preserve">',
        '<rect width="100%" height="100%" rx="6" fill="#0d1117"/>',
    ]
    for line, column, span in words:
        place = f'x="{MARGIN + column * CELL:.1f}" y="{MARGIN + line * LINE + 14}"'
        struck = "" if span.accepted else ' opacity=".5" text-decoration="line-through"'
        parts.append(f'<text {place} fill="{FILLS[span.source]}"{struck}>{escape(span.text)}</text>')
    return "\n".join([*parts, "</svg>"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    add_flags(parser, Options)
    args = parser.parse_args()
    with LLM(**asdict(from_args(args, Options))) as llm:
        params = SamplingParams(temperature=0, max_tokens=160, explain=True)
        (result,) = llm.chat([dict(role="user", content=args.prompt)], params)
    heading = [Span(f'$ nebulasd generate --explain --temperature 0 "{args.prompt}"\nlegend:', NOTE)]
    legend = [span._replace(text=f" {span.text}") for span in LEGEND]
    ending = [f"{result.stats.tokens_per_round:.2f} tokens per round", *acceptance(result.stats)[:2]]
    answer = Display(llm.tokenizer).spans(result.rounds or ())
    print(svg([*heading, *legend, Span("\n\n", NOTE), *answer, Span("\n\n" + "\n".join(ending), NOTE)]))
