from tests.preprocess.fixtures import *  # noqa: F403
