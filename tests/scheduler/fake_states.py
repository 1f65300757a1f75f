"""Recurrent states for the fault simulation. A state is the hash of the tokens that it includes."""

from nebulasd.ragged import BLOCK
from nebulasd.scheduler.messages import MAX_DEPTH


class FakeStates:
    """A slot's state is garbage while a batch writes it, so a copy that overlaps the batch is caught."""

    def __init__(self, pool, spec, seen):
        self.pool, self.spec, self.seen = pool, spec, seen
        self.records = {}  # by slot: the hashes at the positions after its state

    def cells(self, slot):
        """The first and the last of a state's cells in the pool, so that half a copy is caught too."""
        states = self.spec.states
        assert 0 <= slot < states.slots
        first = (self.spec.blocks + 1 + slot * states.slot_blocks) * BLOCK
        return first, first + states.tokens - 1

    def write(self, slot, value):
        for cell in self.cells(slot):
            self.pool[cell] = value

    def begin(self, run):
        slots = run.slots.numbers.tolist()
        self.found = [{self.pool.get(cell) for cell in self.cells(slot)} for slot in slots]
        self.written = slots + run.recurrence.snapshots[2::3].tolist()
        assert len(set(self.written)) == len(self.written), "two states share a slot"
        for slot in self.written:
            self.write(slot, "being written")

    def end(self, run, computed):
        for slot in self.written:
            assert all(self.pool[cell] == "being written" for cell in self.cells(slot)), (
                "a fetch hit a used slot"
            )
        starts, finals, snapshots = (array.tolist() for array in run.recurrence)
        for i, (slot, values) in enumerate(zip(run.slots.numbers.tolist(), computed)):
            start, held, final = starts[i], run.held[i], finals[i]
            assert start <= held and start <= final <= len(values), "a state was asked to go back"
            assert not start or self.found[i] == {values[start - 1]}, "a batch ran on a stale state"
            assert self.records.get(slot, [])[: held - start] == values[start:held], "records are missing"
            assert len(values) - final <= MAX_DEPTH, "too many records"
            self.write(slot, values[final - 1] if final else None)
            self.records[slot] = values[final:]
            self.seen["replayed"] += held - start
        for i, position, slot in zip(snapshots[::3], snapshots[1::3], snapshots[2::3]):
            assert starts[i] < position <= finals[i]
            self.write(slot, computed[i][position - 1])
            self.seen["snapshots"] += 1
