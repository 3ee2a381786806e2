"""The fingerprint as docs/reference/fingerprint.md defines it, in plain Python, from bytes."""

import hashlib

MASK = 2**64 - 1


def word_hash(index, word):
    z = (word + (index + 1) * 0x9E3779B97F4A7C15) & MASK
    z = ((z ^ (z >> 30)) * 0xBF58476D1CE4E5B9) & MASK
    z = ((z ^ (z >> 27)) * 0x94D049BB133111EB) & MASK
    return z ^ (z >> 31)


def tensor_sum(data, itemsize):
    size = min(itemsize, 8)
    words = (int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size))
    return sum(word_hash(index, word) for index, word in enumerate(words)) & MASK


def fingerprint_of(entries):
    """`entries` maps each name to its dtype's name, item size, shape and row-major bytes."""
    text = b""
    for name in sorted(name.encode() for name in entries):
        dtype, itemsize, shape, data = entries[name.decode()]
        dims = ",".join(str(size) for size in shape)
        total = tensor_sum(data, itemsize)
        text += b"%d:%s %s [%s] %016x\n" % (len(name), name, dtype.encode(), dims.encode(), total)
    return "v1:" + hashlib.blake2b(text, digest_size=16).hexdigest()
