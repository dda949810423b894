"""What is there only for Dynamo and Inductor. They take seconds to import, so each module waits for its first trace."""

from typing import Any

from torch import Tensor

from float8.tensor.wrapper import TRACING, handles


@handles(TRACING, "weight")
def _on_meeting_a_weight() -> None:
    from float8.compile.dynamo import edit_graph_after_tracing

    edit_graph_after_tracing()


@handles(TRACING, "linear")
def _linear(*arguments: Any) -> Tensor:
    from float8.compile.linear import linear

    return linear(*arguments)
