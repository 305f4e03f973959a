"""The interactive step response that `pcdyn explore` serves. It needs the `explore` extra."""
