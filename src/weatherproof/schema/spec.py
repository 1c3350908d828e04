"""How a component is named in a job's settings and in a weights file."""

from typing import Any

from weatherproof.schema.fields import Section

Options = dict[str, Any]


class Spec(Section):
    """A component's name and its constructor's arguments: enough to build it again."""

    name: str
    options: Options
