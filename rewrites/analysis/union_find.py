"""A union-find structure."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)


class UnionFind(Generic[Item]):
    def __init__(self) -> None:
        self._parents: dict[Item, Item] = {}

    def __contains__(self, item: object) -> bool:
        return item in self._parents

    def find_root(self, item: Item) -> Item:
        parents = self._parents
        while parents.get(item, item) != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def union(self, items: Sequence[Item]) -> None:
        for item in items:
            self._parents[self.find_root(item)] = self.find_root(items[0])

    def get_sets(self) -> dict[Item, list[Item]]:
        """The members of each set, by its root."""
        groups: defaultdict[Item, list[Item]] = defaultdict(list)
        for item in self._parents:
            groups[self.find_root(item)].append(item)
        return groups
