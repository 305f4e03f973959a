from .responses import read_response as read_response
from .trials import Response as Response
