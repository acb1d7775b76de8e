"""deploy/cloud-init/user-data.yaml, and the edits that an operator makes to it."""

from pathlib import Path

import yaml

from vm import REPO

USER_DATA = REPO / "deploy/cloud-init/user-data.yaml"


def files_of(text):
    return {Path(one["path"]).name: one["content"] for one in yaml.safe_load(text)["write_files"]}


def edited(*replacements):
    """Each pair replaces the first occurrence. No file may change but those that are marked EDIT."""
    text = original = USER_DATA.read_text()
    for old, new in replacements:
        assert old in text, old
        text = text.replace(old, new.replace("\n", "\n      "), 1)
    assert files_of(text)["holdfast-join"] == files_of(original)["holdfast-join"]
    return text
