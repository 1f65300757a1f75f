"""The scheduler, as pure decisions: events and the time go in, commands come out. No torch, clock or I/O."""
