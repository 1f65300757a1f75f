"""Pure decisions: events and the time go in, commands come out. No torch, no clock, no I/O."""
