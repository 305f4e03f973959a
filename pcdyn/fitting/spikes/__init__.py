"""Fitting cells to their spike times.

A spike that a parameter moves makes the loss jump. So the recorded spikes are imposed on the cell,
and all that is fitted is then smooth. `trains` puts the user's times on a run's steps, `observed`
takes them from the data, and `checks` refuses a fit that needs them and has none. `firing` scores
the hazard or the threshold at those steps, and `balance` weighs that score against the potential.
`guidance` finds a start for a cell whose potential can run away.
"""
