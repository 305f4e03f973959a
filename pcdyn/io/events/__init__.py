"""Event-camera recordings: a decoder for each format, behind one streaming reader."""
