"""Works out the buffers of each file of a program, and what the host copies between them, from its commands alone.

On rocket each core has a file with memory of its own. A byte that one file writes is *stale* in all the others. So
before each submit, each job's file gets the stale bytes that the job reads, from whoever wrote them last. Every task
then reads what it would if all the cores had one memory.

Allocation has cut the regions into *zones*, so that what the host copies lies apart from what it does not. Of each
zone, a file holds only the sections that its tasks use. Those that the host touches at the same barriers share a
buffer.
"""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

from pydelegate.compiler import host_cost
from pydelegate.compiler.emit.decoding import DecodedProgram
from pydelegate.compiler.passes.allocate import ALIGNMENT, MemoryMap
from pydelegate.compiler.refusals import NO_FAULT, PartitionError
from pydelegate.npu.access import ByteSet, constants_read, cubes_read, cubes_written
from pydelegate.npu.alignment import round_up
from pydelegate.npu.cores import submits
from pydelegate.npu.description import Cube, Description
from pydelegate.program import HOST, Exchange, FileBuffer, HostCopy, Job, Program, Region, Section, buffer_bytes

_NOTHING = ByteSet.of([])
_LEAST_GAP = 4096  # between two sections. A smaller one would save less than the further copies cost


class _Zone:
    """Follows one zone through a run: who wrote each byte last, and who lacks it. It counts in decoded addresses."""

    def __init__(self, region: Region, base: int, start: int, stop: int) -> None:
        self.region, self._base = region, base
        self.start, self.stop = base + start, base + stop
        self.sections = {HOST: [Section(HOST, region, start, stop - start)]}  # by file
        self._latest: dict[int, ByteSet] = defaultdict(lambda: _NOTHING)
        self._stale: dict[int, ByteSet] = defaultdict(lambda: _NOTHING)

    @property
    def is_copied(self) -> bool:
        """Whether the host may have to copy any of it during a run."""
        if self.region is Region.SCRATCH:
            return len(self.sections.keys() - {HOST}) > 1
        return self.region is not Region.CONSTANTS

    def add_file(self, file: int, spans: Iterable[tuple[int, int]]) -> None:
        """Give a file sections that hold these spans."""
        joined: list[list[int]] = []
        for start, stop in sorted(spans) if self.region is not Region.CONSTANTS else [(self.start, self.stop)]:
            # The spare line holds the padding of a packed image's last row.
            start, stop = start - start % ALIGNMENT, min(round_up(stop, ALIGNMENT) + ALIGNMENT, self.stop)
            if joined and start - joined[-1][1] < _LEAST_GAP:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        self.sections[file] = [Section(file, self.region, start - self._base, stop - start) for start, stop in joined]

    def bytes_of(self, file: int) -> ByteSet:
        return ByteSet.of(map(self._cube, self.sections[file]))

    def section_at(self, file: int, address: int) -> Section:
        return next(section for section in self.sections[file] if address < self._cube(section).stop)

    def write(self, writer: int, written: ByteSet) -> None:
        for other in self.sections.keys() - {writer}:
            self._latest[other] -= written
            self._stale[other] |= written
        self._latest[writer] |= written
        self._stale[writer] -= written

    def fetch(self, reader: int, wanted: ByteSet) -> Iterator[HostCopy]:
        """Yield the copies that bring these bytes up to date for the reader."""
        missing = wanted & self._stale[reader]
        self._stale[reader] -= missing
        for writer, sources in self.sections.items():
            for source, destination in itertools.product(sources, self.sections[reader]):
                in_both = ByteSet.of([self._cube(source)]) & ByteSet.of([self._cube(destination)])
                for start, size, runs, stride in _evenly_spaced(missing & self._latest[writer] & in_both):
                    yield HostCopy(source, destination, start - self._base, size, runs, stride)

    def to_the_host(self) -> Iterator[HostCopy]:
        return self.fetch(HOST, self.bytes_of(HOST))

    def _cube(self, section: Section) -> Cube:
        return Cube.of_bytes(self._base + section.start, section.size)


class _Accesses(NamedTuple):
    """What one job touches, by zone."""

    read: dict[_Zone, list[Cube]]
    written: dict[_Zone, list[Cube]]

    def with_zones(self) -> Iterator[tuple[_Zone, Cube]]:
        return ((zone, cube) for each in self for zone, cubes in each.items() for cube in cubes)


def plan_exchange(program: Program, memory: MemoryMap) -> Exchange:
    """Return the sections and copies for a program that was allocated `in_files`."""
    decoded = DecodedProgram(program)
    cuts = {Region.SCRATCH: memory.zone_ends, Region.OUTPUT: [job.receipt_offset for job in program.jobs]}
    zones = [
        _Zone(region, decoded.addresses[region], start, stop)
        for region in Region
        for start, stop in itertools.pairwise(sorted({0, *cuts.get(region, ()), program.sizes[region]}))
    ]
    jobs = [(job, _accesses(decoded.tasks(job), zones)) for job in program.jobs]

    # Silicon may touch more than the decoder knows of, so all the room that allocation has left must be mapped too.
    spans: dict[tuple[_Zone, int], list[Cube]] = defaultdict(list)
    for file, region, start, size in memory.mapped:
        cube = Cube.of_bytes(decoded.addresses[region] + start, size)
        spans[_zone_of(cube, zones), file].append(cube)
    for job, own in jobs:
        for zone, cube in own.with_zones():
            spans[zone, job.file].append(cube)
    for (zone, file), cubes in spans.items():
        zone.add_file(file, [(cube.start, cube.stop) for cube in cubes])

    def used_by(job: Job, own: _Accesses) -> tuple[Section, ...]:
        used = (zone.section_at(job.file, cube.start) for zone, cube in own.with_zones())
        return Section(job.file, Region.COMMANDS, 0, program.sizes[Region.COMMANDS]), *dict.fromkeys(used)

    used, handovers = tuple(itertools.starmap(used_by, jobs)), tuple(_handovers(jobs, zones))
    scratch = tuple(copy for zone in zones if zone.region is Region.SCRATCH for copy in zone.to_the_host())
    held = (section for zone, file in spans for section in zone.sections[file])
    return Exchange(_buffers(itertools.chain(*used, held), handovers), used, handovers, scratch)


def _handovers(jobs: Sequence[tuple[Job, _Accesses]], zones: Sequence[_Zone]) -> Iterator[tuple[HostCopy, ...]]:
    """Play the run through. Each file gets all its inputs at the start, so that they are synced only once."""
    (inputs,) = (zone for zone in zones if zone.region is Region.INPUT)
    outputs, *receipts = (zone for zone in zones if zone.region is Region.OUTPUT)
    inputs.write(HOST, inputs.bytes_of(HOST))
    copies = [copy for job, own in jobs for copy in inputs.fetch(job.file, ByteSet.of(own.read[inputs]))]
    for submit in submits([job.core for job, _ in jobs]):
        together = jobs[submit.start : submit.stop]
        for job, own in together:
            for zone, cubes in own.read.items():
                if zone.is_copied:
                    copies += zone.fetch(job.file, ByteSet.of(cubes))
        yield tuple(copies)
        for job, own in together:
            for zone, cubes in own.written.items():
                zone.write(job.file, ByteSet.of(cubes) if zone.is_copied else zone.bytes_of(job.file))
        copies = [copy for index in submit for copy in receipts[index].to_the_host()]
    yield *copies, *outputs.to_the_host()


def _buffers(sections: Iterable[Section], handovers: Sequence[Sequence[HostCopy]]) -> tuple[FileBuffer, ...]:
    """Put each section in the buffer where it adds least to the syncs, the largest first, or else in a new one."""
    synced_at: dict[Section, set[int]] = {section: set() for section in sections}
    for number, copies in enumerate(handovers):
        for section in (end for copy in copies for end in (copy.source, copy.destination) if end.file != HOST):
            synced_at[section].add(number)

    def price(buffer: FileBuffer) -> float:
        return len(set().union(*map(synced_at.__getitem__, buffer))) * host_cost.syncs_bytes(buffer_bytes(buffer))

    buffers: list[FileBuffer] = []
    for section in sorted(synced_at, key=attrgetter("size"), reverse=True):
        savings = {
            index: price(buffer) + price((section,)) - price((*buffer, section))
            for index, buffer in enumerate(buffers)
            if buffer[0].file == section.file and synced_at[section] & synced_at[buffer[0]]
        }
        if savings and savings[best := max(savings, key=savings.__getitem__)] > 0:
            buffers[best] += (section,)
        else:
            buffers.append((section,))
    return tuple(buffers)


def _accesses(tasks: Sequence[Description], zones: Sequence[_Zone]) -> _Accesses:
    found = _Accesses(defaultdict(list), defaultdict(list))
    for task in tasks:
        for cube in cubes_read(task) + constants_read(task):
            found.read[_zone_of(cube, zones)].append(cube)
        for cube in cubes_written(task):
            found.written[_zone_of(cube, zones)].append(cube)
    return found


def _zone_of(cube: Cube, zones: Sequence[_Zone]) -> _Zone:
    zone = zones[bisect.bisect(zones, cube.start, key=attrgetter("start")) - 1]
    if cube.stop > zone.stop:
        raise PartitionError(NO_FAULT.refusal(f"a task runs past the end of its {zone.region.value} buffer"))
    return zone


def _evenly_spaced(wanted: ByteSet) -> Iterator[tuple[int, int, int, int]]:
    """Join runs that are alike, as a band's are in each surface. Yield each group's start, size, runs and stride."""
    by_size = defaultdict(list)
    for start, stop in wanted.ranges.tolist():
        by_size[stop - start].append(start)
    for size, (first, *others) in by_size.items():
        runs, stride = 1, size
        for start in others:
            if runs == 1:
                stride = start - first
            if start == first + runs * stride:
                runs += 1
            else:
                yield first, size, runs, stride
                first, runs, stride = start, 1, size
        yield first, size, runs, stride
