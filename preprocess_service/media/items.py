"""A media item after processing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
from numpy.typing import NDArray

from tandem.tensors import write_tensor
from tandem.v1 import inputs_pb2 as pb


class MediaSource(NamedTuple):
    """An item as the request gives it, and the field that it is in."""

    message: pb.Media
    field: str


@dataclass(frozen=True)
class MediaItem:
    modality: "pb.Modality"
    # Shared between requests through the cache, so never written to.
    features: Mapping[str, NDArray[Any]]
    # The text that replaces the item's mark.
    expansion: str = ""
    # The token that the model fills with it, and the length of each run of those in the expansion.
    token_id: int = 0
    runs: Sequence[int] = ()
    uuid: str | None = None
    # Of audio.
    seconds: float | None = None

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in self.features.values()) + len(self.expansion)


class PlacedItem(NamedTuple):
    item: MediaItem
    placeholders: Sequence[pb.TokenRange] = ()

    def add_to(self, messages: RepeatedCompositeFieldContainer[pb.MultiModalData]) -> None:
        """Written in place, since a message that is put into another is copied three times."""
        item = self.item
        message = messages.add(
            modality=item.modality, placeholders=self.placeholders, uuid=item.uuid, seconds=item.seconds
        )
        for name, array in item.features.items():
            write_tensor(message.features[name], array)
