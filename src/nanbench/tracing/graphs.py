"""Walking autograd's graph."""

from typing import Any

from torch import Tensor, nn


def graph_nodes(loss: Tensor) -> set[Any]:
    nodes = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            waiting += [following for following, _ in node.next_functions]
    return nodes


def weights_behind(loss: Tensor) -> list[Tensor]:
    leaves = (getattr(node, "variable", None) for node in graph_nodes(loss))
    return [leaf for leaf in leaves if isinstance(leaf, nn.Parameter)]
