"""The built-in message formats, for tests that build a core by hand."""

from enum import IntEnum

import attrs

from qmesh.discovery import Plugins
from qmesh.protocols import formats

Format = IntEnum("Format", {name: each.id for name, each in vars(formats).items() if each in formats.FORMATS})


def with_codecs(codec_for, *other_plugins):
    """The built-in formats, each with the codec that `codec_for(format)` gives."""
    built_in = [attrs.evolve(each, codec=lambda id=each.id: codec_for(Format(id))) for each in formats.FORMATS]
    return Plugins([*built_in, *other_plugins])
