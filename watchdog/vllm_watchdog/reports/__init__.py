"""Verdicts and captures, for people: Markdown, the page and the terminal."""
