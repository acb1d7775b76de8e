#!/usr/bin/env python3
"""Runs code that you do not trust, with one domain allowed and nothing else.

pip install axern-sdk==0.12.1
AXERN_ENDPOINT=unix:/run/holdfast/agent.sock python3 untrusted_code.py python:3-slim example.com example.org
"""

import argparse

from axern_sdk import AxernClient, NetworkPolicy, Sandbox

UNTRUSTED = """
import sys, urllib.request
for host in sys.argv[1:]:
    try:
        print(host, "answered", urllib.request.urlopen(f"http://{host}/", timeout=10).status)
    except OSError as error:
        print(host, "is out of reach:", error)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", help="an image that has python3")
    parser.add_argument("allowed", help="the one domain that the code may reach")
    parser.add_argument("other", help="another that it will try")
    arguments = parser.parse_args()

    with Sandbox(
        client=AxernClient.from_env(),
        image=arguments.image,
        network_policy=NetworkPolicy.allow_domains(arguments.allowed),
        limit_ephemeral_storage="64Mi",
    ) as sandbox:
        sandbox.write_file("/job.py", UNTRUSTED)
        result = sandbox.exec(["python3", "/job.py", arguments.allowed, arguments.other], timeout_seconds=60)
        print(result.stdout_text() + result.stderr_text(), end="")
        print(f"To see why: sudo holdfast egress log {sandbox.run_id}")
        return result.exit_code


if __name__ == "__main__":
    raise SystemExit(main())
