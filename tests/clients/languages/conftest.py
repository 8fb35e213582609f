from tests.support.fronts import *  # noqa: F403
