"""The shards of a live model, on all ranks, as lazy tensors.

The *catalog* lists the tensors that the ranks hold between them. An `Exchange` is their source:
while it runs, any rank can read any window, and the ranks that hold the values send them.

    exchange = Exchange(catalog_of(model, ranks, members), ranks)
    tensors = [names[0] for names in exchange.tied_tensors()]
    exchange.run(lambda: ...)  # on every rank; each reads what it wants, or nothing

Where one rank has what all others of a group want, `broadcast_` sends it.
"""

from shardinit.exchange.broadcasts import Sent, broadcast_, buffer_for
from shardinit.exchange.catalog import Catalog, catalog_of, has_plain_values
from shardinit.exchange.numbering import renumbered_layers
from shardinit.exchange.plain_shards import HeldShard, share_out
from shardinit.exchange.replicas import check_replicas
from shardinit.exchange.rounds import Exchange
