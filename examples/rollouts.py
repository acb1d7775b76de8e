#!/usr/bin/env python3
"""Sets a repository up once, and runs 20 rollouts from it, each in a sandbox of its own with no network.

pip install ./clients/python
AXERN_ENDPOINT=unix:/run/holdfast/agent.sock python3 rollouts.py python:3-slim ./project --setup 'pip install -e .'
"""

import argparse
import uuid
from concurrent.futures import ThreadPoolExecutor

from axern_sdk import AxernClient, NetworkPolicy
from holdfast import Sandbox, remove_snapshot


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("repository")
    parser.add_argument("--setup", default="python3 -m compileall -q .", help="runs once, with a network")
    parser.add_argument(
        "--command",
        default="python3 -m unittest discover",
        help="runs in each rollout, with its number in $ROLLOUT",
    )
    parser.add_argument("--rollouts", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=4)
    arguments, client = parser.parse_args(), AxernClient.from_env()

    with Sandbox(client=client, image=arguments.image, timeout=3600) as setup:
        setup.upload_tree(arguments.repository, "/repository")
        setup.exec(arguments.setup, cwd="/repository", check=True)
        ready = setup.commit(f"rollouts-{uuid.uuid4().hex[:8]}")

    def rollout(number: int) -> bool:
        with Sandbox(
            client=client, image=ready.image, network_policy=NetworkPolicy.deny_all(), timeout=600
        ) as sandbox:
            return (
                sandbox.exec(arguments.command, cwd="/repository", env={"ROLLOUT": str(number)}).exit_code
                == 0
            )

    try:
        with ThreadPoolExecutor(arguments.at_once) as threads:
            passed = sum(threads.map(rollout, range(arguments.rollouts)))
    finally:
        remove_snapshot(client, ready.name)
    print(f"{passed} of {arguments.rollouts} rollouts passed")
    return int(passed < arguments.rollouts)


if __name__ == "__main__":
    raise SystemExit(main())
