import torch


def count_collectives(function, *args):
    """How many collectives gloo really runs in `function(*args)`."""
    with torch.profiler.profile() as profile:
        function(*args)
    return sum(event.name.startswith("gloo:") for event in profile.events())
