#!/usr/bin/env python3
"""Uploads a repository, runs its tests with no network, and downloads the results.

pip install axern-sdk==0.12.1
AXERN_ENDPOINT=unix:/run/holdfast/agent.sock python3 test_a_repository.py python:3-slim ./project ./results
"""

import argparse

from axern_sdk import AxernClient, NetworkPolicy, Sandbox


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="an image that has what the tests need")
    parser.add_argument("repository", help="a directory with no symbolic link in it")
    parser.add_argument("results", help="gets tests.log, and whatever the tests put in $RESULTS")
    parser.add_argument("--command", default="python3 -m unittest discover --verbose")
    arguments = parser.parse_args()

    with Sandbox(
        client=AxernClient.from_env(), image=arguments.image, network_policy=NetworkPolicy.deny_all()
    ) as sandbox:
        sandbox.upload_dir(arguments.repository, "/repository")
        sandbox.mkdir("/results")
        script = f"({arguments.command}) >/results/tests.log 2>&1"
        result = sandbox.exec(script, cwd="/repository", env={"RESULTS": "/results"}, timeout_seconds=600)
        sandbox.download_dir("/results", arguments.results)
    print(f"The tests {'passed' if result.exit_code == 0 else 'failed'}; see {arguments.results}/tests.log")
    return result.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
