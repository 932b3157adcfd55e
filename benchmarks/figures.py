"""Prints figures as the Markdown tables of docs/figures.md, and keeps the limits that they miss."""


class Figures:
    def __init__(self):
        self._misses = []

    def table(self, title, *columns):
        print(f"\n### {title}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}", flush=True)

    def row(self, *cells):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    def limit(self, what, value, most, unit):
        if value > most:
            self._misses.append(f"Missed: {what} took {value:.3g} {unit}, and the limit is {most:g} {unit}.")

    def exit(self):
        raise SystemExit("\n".join(self._misses) or 0)
