"""The shards of a live model, on all ranks, as lazy tensors."""

from shardinit.exchange.catalog import catalog_of
from shardinit.exchange.rounds import Exchange
