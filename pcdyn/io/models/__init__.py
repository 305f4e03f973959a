"""A model and its state, in one file that holds no code.

1. `saving.py` has `save` and `load`, and `archive.py` is the zip file that they write and read.
2. `encoding.py` describes a model in JSON, and `decoding.py` builds it again. Both name classes and
   functions by `vocabulary.py`. `wiring.py` does their work for a projection's synapses.
3. `migrations.py` converts the files of earlier formats.
"""
