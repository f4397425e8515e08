"""The headline results as an SVG: a bar for each median, and a line for its range."""

from typing import Any

from bench.report import rounded

PANELS = {
    "join_s": "Bare machine to Ready, s (less is better)",
    "token_ms": "A token, ms (less is better)",
    "tcp_gbit": "One TCP stream, Gbit/s (more is better)",
    "relay_gbit": "The same by relay, Gbit/s (more is better)",
    "ping_ms": "Idle ping, ms (less is better)",
    "peak_mb": "The tunnel's peak memory, MB (less is better)",
}
WIDTH, HEIGHT, LABEL, BAR, ROW = 420, 116, 115, 230, 24


def panel(title: str, bars: dict[str, Any]) -> list[str]:
    shapes = [f'<text x="10" y="20" font-weight="bold">{title}</text>']
    scale = BAR / max((each["max"] for each in bars.values()), default=1)
    for row, name in enumerate(sorted(bars, key=lambda name: name != "nodegraft")):
        low, middle, high = (bars[name][key] * scale for key in ("min", "median", "max"))
        y, colour = 32 + row * ROW, "#1f6feb" if name == "nodegraft" else "#b6bec7"
        shapes += [
            f'<text x="10" y="{y + 13}">{name.replace("_", "-")}</text>',
            f'<rect x="{LABEL}" y="{y}" width="{middle:.1f}" height="18" fill="{colour}"/>',
            f'<path d="M{LABEL + low:.1f} {y + 9}H{LABEL + high:.1f}" stroke="#000"/>',
            f'<text x="{LABEL + high + 6:.1f}" y="{y + 13}">{rounded(bars[name]["median"])}</text>',
        ]
    return shapes


def draw(spread: dict[str, Any]) -> str:
    size = f'width="{2 * WIDTH}" height="{len(PANELS) // 2 * HEIGHT}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="#fff"/>',
    ]
    for number, (kind, title) in enumerate(PANELS.items()):
        bars = {key.split(".")[1]: each for key, each in spread.items() if key.startswith(kind)}
        position = f"translate({number % 2 * WIDTH} {number // 2 * HEIGHT})"
        lines += [f'<g transform="{position}">', *panel(title, bars), "</g>"]
    return "\n".join([*lines, "</svg>\n"])
