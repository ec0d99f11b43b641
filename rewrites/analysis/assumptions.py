"""A view of the graph under relations between sizes that only a fused node will enforce."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import replace
from functools import cache, partial

from ..ir.graph import Graph, Size, TensorInfo
from .sizes import Broadcast, SizeMap, broadcast_sizes, map_sizes


def assume_sizes(graph: Graph, substitutions: Mapping[Size, Size]) -> Graph:
    """The same nodes and tensors, with each key of `substitutions` replaced in their sizes."""
    substitute = cache(partial(_substitute, substitutions))
    return replace(
        graph,
        tensor_infos=_MappedInfos(graph.tensor_infos, substitute),
        simplify_size=lambda size: substitute(graph.simplify_size(size)),
    )


def _substitute(substitutions: Mapping[Size, Size], size: Size) -> Size:
    return size.xreplace(substitutions).replace(Broadcast, broadcast_sizes)


class _MappedInfos(MutableMapping[str, TensorInfo]):
    """Maps sizes on demand, since an analysis reads few of a large graph's tensors."""

    def __init__(self, infos: MutableMapping[str, TensorInfo], function: SizeMap) -> None:
        self._infos, self._function = infos, function

    def __getitem__(self, name: str) -> TensorInfo:
        return map_sizes(self._infos[name], self._function)

    def __setitem__(self, name: str, info: TensorInfo) -> None:
        self._infos[name] = replace(info, shape=None, value=None)  # its sizes are only assumed

    def __delitem__(self, name: str) -> None:
        del self._infos[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)
