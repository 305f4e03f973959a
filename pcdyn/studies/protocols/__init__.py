"""The built-in studies, and the stimuli that they show."""
