"""Self-contained HTML pages, which the commands write beside their results.

Read `page.py` first: it fills a template, and writes the page and results.json. `images.py` puts a
figure into a page, and `stacking.py` rearranges a wide one for a narrow screen.

Each command then has a file that prepares its page, and a template that extends `base.html`:

- `studies.py` and `reproduce.html`.
- `fit.py` and `fit.html`, with the figures in `fit_figures.py`.
- `evoked.py` and `evoked.html`, with the figures in `evoked_figures.py`.
- `encoding.py` and `encode.html`.
"""
