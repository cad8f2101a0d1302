"""Takes the host's time out of a step. The package's self-check has the timer."""

import torch

from megatron_xent._self_check.timing import Step


def graphed(step: Step) -> Step:
    """The same work without the host's share, which a model's other layers would hide."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda keep_alive=step: graph.replay()
