"""A minimal writer of OLE compound files, after Microsoft's specification [MS-CFB], with sectors of 4096 bytes."""

import itertools
import struct

import numpy as np

SECTOR_SIZE = 4096
MINI_SECTOR_SIZE = 64
FREE = 0xFFFFFFFF
END_OF_CHAIN = 0xFFFFFFFE
FAT_SECTOR = 0xFFFFFFFD
STORAGE, STREAM, ROOT = 1, 2, 5


class SectorPool:
    def __init__(self, sector_size, generator=None):
        self.sector_size = sector_size
        self.generator = generator
        self.sectors = []
        self.table = []

    def append_stream(self, data):
        """Return the first sector of `data`. With a generator, the stream's sectors are in random order."""
        chunks = [data[start : start + self.sector_size] for start in range(0, len(data), self.sector_size)]
        indices = len(self.sectors) + np.arange(len(chunks))
        indices = (self.generator.permutation(indices) if self.generator else indices).tolist()
        self.sectors += [b""] * len(chunks)
        self.table += [FREE] * len(chunks)
        for chunk, (index, next_index) in zip(chunks, itertools.pairwise([*indices, END_OF_CHAIN]), strict=True):
            self.sectors[index] = chunk.ljust(self.sector_size, b"\0")
            self.table[index] = next_index
        return indices[0] if indices else END_OF_CHAIN


def pack_table(table):
    entries_per_sector = SECTOR_SIZE // 4
    return np.array(table + [FREE] * (-len(table) % entries_per_sector), "<u4").tobytes()


def pack_entry(name, kind, sibling=FREE, child=FREE, start=0, size=0):
    encoded_name = f"{name}\0".encode("utf-16-le")
    return struct.pack("<64sHBB3I36xIQ", encoded_name, len(encoded_name), kind, 1, FREE, sibling, child, start, size)


def write_ole(path, streams, generator=None):
    """Write `streams`, a dict from "Storage/Stream" to bytes."""
    pool = SectorPool(SECTOR_SIZE, generator)
    mini_pool = SectorPool(MINI_SECTOR_SIZE)
    entries = {"": {"name": "Root Entry", "kind": ROOT}}

    def add_entry(full_name, **fields):
        parent_name, _, name = full_name.rpartition("/")
        if parent_name not in entries:
            add_entry(parent_name, kind=STORAGE)
        parent = entries[parent_name]
        entries[full_name] = {"name": name, "sibling": parent.get("child", FREE), **fields}
        parent["child"] = len(entries) - 1

    for name, data in streams.items():
        start = (pool if len(data) >= SECTOR_SIZE else mini_pool).append_stream(data)
        add_entry(name, kind=STREAM, start=start, size=len(data))
    mini_stream = b"".join(mini_pool.sectors)
    entries[""] |= {"start": pool.append_stream(mini_stream), "size": len(mini_stream)}
    mini_table = pack_table(mini_pool.table)
    mini_table_start = pool.append_stream(mini_table)
    directory = b"".join(pack_entry(**entry) for entry in entries.values())
    directory_start = pool.append_stream(directory)
    table_sector_count = len(pool.table) // (SECTOR_SIZE // 4 - 1) + 1
    table_sectors = list(range(len(pool.table), len(pool.table) + table_sector_count))
    header = struct.pack(
        "<8s16x5H6x9I109I",
        bytes.fromhex("d0cf11e0a1b11ae1"),
        *(0x3E, 4, 0xFFFE, 12, 6),
        *(-(-len(directory) // SECTOR_SIZE), table_sector_count, directory_start, 0, SECTOR_SIZE),
        *(mini_table_start, len(mini_table) // SECTOR_SIZE, END_OF_CHAIN, 0),
        *table_sectors + [FREE] * (109 - table_sector_count),
    )
    table = pack_table(pool.table + [FAT_SECTOR] * table_sector_count)
    path.write_bytes(b"".join([header.ljust(SECTOR_SIZE, b"\0"), *pool.sectors, table]))
