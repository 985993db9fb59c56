"""tensiometer's flow estimate of a parameter shift. Run it with that package's own Python.

It trains one flow, where its default of ten takes ten times as long.

python peer.py FIRST_ROOT SECOND_ROOT NAME NAME ...
"""

import json
import os
import sys

os.environ["TF_USE_LEGACY_KERAS"] = "1"

from getdist import loadMCSamples
from tensiometer import mcmc_tension
from tensiometer.utilities.stats_utilities import from_confidence_to_sigma

first, second = (loadMCSamples(root, no_cache=True) for root in sys.argv[1:3])
differences = mcmc_tension.parameter_diff_chain(first, second, param_names=sys.argv[3:])
# Its flows leave out derived parameters unless they are named.
names = differences.getParamNames().list()
(probability, *_), _ = mcmc_tension.flow_parameter_shift(differences, param_names=names, pop_size=1, feedback=0)
print(json.dumps({"sigma": float(from_confidence_to_sigma(probability))}))
