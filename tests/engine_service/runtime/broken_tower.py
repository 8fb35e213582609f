"""A plugin that makes the vision tower raise on a white tile."""

from engine_service.models.families.smolvlm import VisionTower


def register(_plugins):
    embed = VisionTower.__call__
    VisionTower.__call__ = lambda self, tile: 1 / 0 if tile.min() == 255 else embed(self, tile)
