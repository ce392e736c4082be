"""Ray without its head's API server. As a program it is Ray's own command: `python -m … start --head`.

Even with no dashboard and no statistics, that server asks the clouds' metadata addresses and posts a usage report.
"""

from contextlib import AbstractContextManager
from unittest import mock

from ray._private.node import Node


def without_api_server() -> AbstractContextManager[object]:
    return mock.patch.object(Node, "start_api_server")


if __name__ == "__main__":
    from ray.scripts.scripts import main

    with without_api_server():
        main()  # type: ignore[no-untyped-call]
