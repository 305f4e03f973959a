"""Event-camera recordings: a decoder for each format, behind one streaming reader.

Read the files in this order.

- `source` is what every decoder hands over: facts about the file, and chunks of raw columns.
- `recording` has `read_events`, which picks the decoder, and the `EventRecording` that it returns.
  `geometry` parses its sensor and crop options.
- `checking` turns raw columns into checked events, and `sorting` puts those in time order.
- The decoders are independent of each other. `arrays`, `hdf5` and `text` read general formats.
  `nmnist`, `prophesee` (with `evt3`), `event_stream` and `aedat` read the formats of cameras, and
  share the helpers in `binary`.
"""
