from .contents import describe as describe
from .events.recording import EventRecording as EventRecording
from .events.recording import read_events as read_events
from .responses import read_response as read_response
from .saving import Saved as Saved
from .saving import load as load
from .saving import save as save
from .trials import Response as Response
