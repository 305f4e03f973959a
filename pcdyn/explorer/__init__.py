"""The interactive step response that `pcdyn explore` serves. It needs the `explore` extra.

The browser sends the position of every control, and the server answers with curves and texts.
Read the files in this order:

1. `settings.py`: the controls, and the models that they describe.
2. `curves.py`: the step response and the gain of each model. `frequencies.py` computes the gain,
   and chooses the frequencies at which to do so.
3. `matching.py`: the settings at which a rival without mass looks most like the model with mass.
4. `program.py`: the Python lines that the page offers, which give the same runs.
5. `page.py`: the page with its empty plots. `content.py`: what fills it for some settings.
6. `server.py`, and `templates/page.js`, which is its client.
"""
