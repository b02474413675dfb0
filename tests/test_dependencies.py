import tomllib

from packaging.requirements import Requirement
from packaging.version import Version

from .support.children import ROOT


def versions(requirements):
    parsed = map(Requirement, requirements)
    return {each.name: [Version(bound.version) for bound in each.specifier] for each in parsed}


def test_the_lowest_environment_pins_what_the_package_declares():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project, extras = settings["project"], settings["project"]["optional-dependencies"]
    light = [line for name in Requirement(*extras["all"]).extras for line in extras[name]]
    declared = versions(project["dependencies"] + light)
    assert versions(settings["dependency-groups"]["lowest"]) == declared
