"""The noise in a recording: hum, plus a stationary process whose size may vary.

`model` gives intervals and tests around an ordinary least-squares fit. `whitening` gives the
likelihood, for generalised least squares, evidence and posteriors. The other modules serve those.
"""
