"""Follows the Frigate recipe in docs/hosts.md as Docker would, up to the options that the delegate gets."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from pydelegate.options import ENVIRONMENT_VARIABLE, resolve_options
from tests.support.shared import ROOT

SECTION = (ROOT / "docs/hosts.md").read_text().split("## Frigate\n")[1].split("\n## ")[0]


@pytest.fixture
def options_in_container(monkeypatch):
    def options(users_value=None):
        environment = dict(pair.split("=", 1) for line in instructions("ENV") for pair in shlex.split(line))
        # Compose replaces a variable of the image. It does not add to it.
        for value in re.findall(rf"^ +{ENVIRONMENT_VARIABLE}: *(\S+)", SECTION, re.MULTILINE):
            environment[ENVIRONMENT_VARIABLE] = value.strip("\"'")
        if users_value is not None:
            environment[ENVIRONMENT_VARIABLE] = users_value
        entrypoint = json.loads([*instructions("ENTRYPOINT"), '["/init"]'][0])  # by default, that of Frigate's image
        command = [word.replace("/init", "/usr/bin/env") for word in entrypoint]
        printed = subprocess.check_output(command, env=environment, text=True)
        variables = dict(line.split("=", 1) for line in printed.splitlines())
        monkeypatch.setenv(ENVIRONMENT_VARIABLE, variables[ENVIRONMENT_VARIABLE])
        return resolve_options({})  # Frigate passes none

    return options


def instructions(name):
    return re.findall(rf"^{name} (.*)", SECTION, re.MULTILINE)


def test_the_recipe_demands_the_npu_and_keeps_its_verdicts(options_in_container):
    options = options_in_container()
    assert (options.device, options.cache) == ("npu", Path("/config/pydelegate"))


@pytest.mark.parametrize("value", ["", "verbose:1", "cache:/config/pydelegate", "keep_on_cpu: SOFTMAX; verbose:1;"])
def test_a_compose_file_with_its_own_options_loses_neither(options_in_container, value):
    options = options_in_container(value)
    assert (options.device, options.cache) == ("npu", Path("/config/pydelegate"))
    assert options.verbose == ("verbose" in value)
