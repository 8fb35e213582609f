"""A plugin that makes the vision tower raise on a white tile."""

from engine_service.models.towers.smolvlm import SmolVlm


def register(_plugins):
    embed = SmolVlm.embed
    SmolVlm.embed = lambda self, tile: 1 / 0 if tile.min() == 255 else embed(self, tile)
