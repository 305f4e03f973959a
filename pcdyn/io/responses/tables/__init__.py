"""Responses in tables: delimited text, xlsx workbooks and plain MATLAB variables.

1. From a file to a `Table`. `files.py` opens it, with `workbook.py` for xlsx. `table.py` finds its
   layout and parses it, with `cells.py` to split lines and `header.py` to find the names.
   `matlab_variables.py` makes a table from vectors and matrices.
2. From a `Table` to trials, in `to_trials.py`. `columns.py` decides which column is which, from the
   options and from what `column_names.py` reads in the names. `long_format.py` splits the rows by
   subject, condition and trial. `capital_units.py` restores the letter case of a unit in capitals.
"""
