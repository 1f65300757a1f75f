"""Running the simulator's commands, and profiles to give them."""

import json
from pathlib import Path

from nebulasd.cli import main

# Never edit this file: it stands for those that users have kept. A draft forward takes 1 ms up to 64
# requests, and a verification 20 ms up to 256 tokens.
PROFILE = Path(__file__).parent / "data" / "profile-v1.json"


def answer(capsys, command):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def refusal(capsys, command):
    assert main(command.split()) == 2
    return capsys.readouterr().err


def edited(file, **changes):
    """Writes PROFILE with other values, named as in `draft__cost__seconds`. None removes a field."""
    profile = json.loads(PROFILE.read_text())
    for path, value in changes.items():
        *parents, name = path.split("__")
        part = profile
        for parent in parents:
            part = part[parent]
        part[name] = value
        if value is None:
            del part[name]
    file.write_text(json.dumps(profile))
    return file
