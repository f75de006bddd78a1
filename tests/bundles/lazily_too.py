"""Another kernel under a name that lazily.py has."""

import ferrule
from tests.bundles import kernels

exports = {
    "scale": ferrule.Example(lambda x, n, factor: kernels.scale[(7,)](x, n, factor, 32), kernels.meta(1), 3, 2.0)
}
