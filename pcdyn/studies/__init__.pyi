from .catalogue import DEFAULT as DEFAULT
from .catalogue import get as get
from .results import Results as Results
from .runner import run as run
from .stimuli import drifting_bars as drifting_bars
from .study import Criterion as Criterion
from .study import Measure as Measure
from .study import Study as Study
