"""Agreement between ranks, and each rank's device."""

from shardinit.ranks.collectives import Ranks, backends_of, identify, rank_device
