"""Every name and parameter that a released manual shows is still importable. Only add to the fixture."""

import inspect
import json
import pkgutil
from annotationlib import Format
from pathlib import Path

RELEASED = json.loads((Path(__file__).parent / "fixtures/public_names.json").read_text())


def test_released_names_keep_their_parameters():
    for path, expected in RELEASED.items():
        target = pkgutil.resolve_name(path)
        parameters = (
            list(inspect.signature(target, annotation_format=Format.STRING).parameters) if expected else []
        )
        assert [name for name in parameters if name in expected] == expected, path
