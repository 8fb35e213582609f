from tests.preprocess_service.fixtures import *  # noqa: F403
