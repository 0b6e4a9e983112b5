"""A map of strings that is small enough to have an item for every clip of a large corpus."""

# UTF-8 uses neither byte, so they can mark where a key and a value start.
_KEY, _VALUE = b"\xff", b"\xfe"
_MOST_IN_BUCKET = 16


class CompactMap:
    """An item takes the bytes of its key and value and a few more, where in a ``dict`` it would take 150 more.

    A key may have several values. The items lie end to end in buckets of bytes, which are searched.
    """

    def __init__(self) -> None:
        self._buckets = [b""]
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: str) -> bool:
        return bool(self.values(key))

    def add(self, key: str, value: str = "") -> None:
        """Give ``key`` one more value."""
        self._append(_KEY + key.encode("utf-8", "surrogatepass") + _VALUE, value)

    def values(self, key: str) -> list[str]:
        """The values of ``key``, in the order in which they were added."""
        head = _KEY + key.encode("utf-8", "surrogatepass") + _VALUE
        found = self._buckets[hash(head) % len(self._buckets)].split(head)[1:]
        return [rest.partition(_KEY)[0].decode("utf-8", "surrogatepass") for rest in found] if found else []

    def claim(self, key: str, value: str = "") -> str | None:
        """Add the item if ``key`` is new. Otherwise, return the value that it already has."""
        head = _KEY + key.encode("utf-8", "surrogatepass") + _VALUE
        if self._buckets[hash(head) % len(self._buckets)].find(head) >= 0:
            return self.values(key)[0]
        self._append(head, value)
        return None

    def _append(self, head: bytes, value: str) -> None:
        size = len(self._buckets)
        self._buckets[hash(head) % size] += head + value.encode("utf-8", "surrogatepass")
        self._count += 1
        if self._count > _MOST_IN_BUCKET * size:
            self._grow()

    def _grow(self) -> None:
        old, size = self._buckets, 4 * len(self._buckets)
        self._buckets = [b""] * size
        while old:  # Each bucket is freed at once, so that the items are never held twice.
            for item in old.pop().split(_KEY)[1:]:
                self._buckets[hash(_KEY + item[: item.index(_VALUE) + 1]) % size] += _KEY + item
